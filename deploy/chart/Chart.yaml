apiVersion: v2
name: thresher
description: Shards that average sparse gradients between data-parallel workers
type: application
version: 0.1.0
appVersion: 0.1.0
