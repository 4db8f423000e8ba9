//! Opens a database, and gives a new one its tables.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::Connection;

/// Kept in SQLite's `user_version`.
const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
#[error(
    "it has schema version {0}, and this release knows {VERSION}: upgrade gpusafed, or move the \
     file away"
)]
pub struct NewerSchema(u32);

/// `journal` is SQLite's name for the way to keep transactions whole.
pub fn open(path: &Path, journal: &str) -> Result<Connection> {
    // SQLite would let everyone read a new file. Its side files take their mode from this one.
    if !path.exists() {
        (File::options().append(true).create(true).mode(0o600)).open(path)?;
    }
    let connection = Connection::open(path)?;
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(version <= VERSION, NewerSchema(version));
    // The write-ahead log stays at about 1 MiB, so that the reserve has room to merge it.
    connection.execute_batch(&format!(
        "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = {journal}; PRAGMA synchronous = FULL;
         PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152;
         PRAGMA temp_store = MEMORY;"
    ))?;
    if version == 0 {
        let tables = include_str!("schema.sql");
        connection.execute_batch(&format!(
            "BEGIN; {tables} PRAGMA user_version = {VERSION}; COMMIT;"
        ))?;
    }
    Ok(connection)
}
