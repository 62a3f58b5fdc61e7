//! Why a call to Redis failed.

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("Redis is not connected")]
    Offline,
    #[error("Redis did not answer: {0}")]
    Silent(String),
    #[error("Redis refused the command: {0}")]
    Refused(String),
    #[error("Redis sent a reply that makes no sense")]
    Garbled,
    #[error(
        "Redis holds schema {found}, and this release knows only up to {known}; upgrade this node"
    )]
    NewerSchema { found: i64, known: i64 },
}
