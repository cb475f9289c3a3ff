"""The same work on Spark's executors. It uses only calls that Spark Connect has too."""
