"""The memory budget, the caches and estimates of working memory."""
