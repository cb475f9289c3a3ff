<project xmlns="http://maven.apache.org/POM/4.0.0">
  <!-- The formats' own JARs, at versions that suit the pyspark in constraints.txt. -->
  <modelVersion>4.0.0</modelVersion>
  <groupId>dagster-lake</groupId>
  <artifactId>spark-jars</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>io.delta</groupId>
      <artifactId>delta-spark_4.1_2.13</artifactId>
      <version>4.1.0</version>
      <exclusions>
        <exclusion>
          <groupId>org.apache.hadoop</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
    <dependency>
      <groupId>org.apache.iceberg</groupId>
      <artifactId>iceberg-spark-runtime-4.1_2.13</artifactId>
      <version>1.11.0</version>
    </dependency>
    <!-- For the older Spark of `make spark-hudi`: Hudi's bundles for Spark 4 are not on every mirror. -->
    <dependency>
      <groupId>org.apache.hudi</groupId>
      <artifactId>hudi-spark3.5-bundle_2.12</artifactId>
      <version>1.2.0</version>
      <exclusions>
        <exclusion>
          <groupId>*</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>
</project>
