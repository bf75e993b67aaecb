//! OpenSearch and Meilisearch as sinks.
