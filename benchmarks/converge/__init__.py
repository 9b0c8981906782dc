"""What a deploy costs when it has nothing to change, against its peers. See docs/performance.md."""
