"""The decorators and factories that define assets."""
