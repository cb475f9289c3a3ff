import pytest

from tests import services
from tests.catalogs.stand_ins import Bucket, UnityCatalog, VendingCatalog


@pytest.fixture(scope="session")
def moto():
    with services.moto() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(moto):
    with Bucket().served(moto) as bucket:
        yield bucket


@pytest.fixture(scope="session")
def rest_on_s3():
    with services.iceberg_rest("s3://lake") as endpoint:
        yield endpoint


@pytest.fixture
def vending(bucket, rest_on_s3):
    with VendingCatalog(bucket).served(rest_on_s3) as catalog:
        yield catalog


@pytest.fixture
def unity(bucket):
    with UnityCatalog(bucket).served() as catalog:
        yield catalog
