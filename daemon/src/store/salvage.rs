//! Finds damage in a database, and copies what can be read of it into a new one.

use std::path::Path;

use anyhow::{Result, ensure};
use rusqlite::types::{FromSql, FromSqlError};
use rusqlite::{Connection, ErrorCode, Row, params};

use super::read::{COLUMNS, event_in};
use super::{schema, sqlite_code};

/// Past a damaged page, each id is tried. The stride doubles after this many failures in a row.
const TRIES_PER_STRIDE: u32 = 4096;

#[derive(Debug, thiserror::Error)]
#[error("the file is damaged: {0}")]
struct Damaged(String);

/// How many events were copied, and how many there should have been, if that can be read.
pub struct Tally {
    pub copied: u64,
    pub expected: Option<u64>,
}

/// Whether `error` comes from what the file holds, so that trying again cannot help.
pub fn is_damage(error: &anyhow::Error) -> bool {
    use rusqlite::Error as Sqlite;
    let bad_value = matches!(
        error.downcast_ref(),
        Some(
            Sqlite::InvalidColumnType(..)
                | Sqlite::IntegralValueOutOfRange(..)
                | Sqlite::FromSqlConversionFailure(..)
                | Sqlite::Utf8Error(..)
                | Sqlite::QueryReturnedNoRows
        )
    );
    let bad_page = matches!(
        sqlite_code(error),
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
    );
    let bad_event = error.is::<serde_json::Error>() || error.is::<FromSqlError>();
    bad_value || bad_page || bad_event || error.is::<Damaged>()
}

/// Reads every page and every event.
pub fn check(reader: &Connection) -> Result<()> {
    let verdict: String = reader.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", Damaged(verdict));
    let mut statement = reader.prepare(&format!("SELECT {COLUMNS} FROM events"))?;
    let mut rows = statement.query([])?;
    while let Some(row) = rows.next()? {
        event_in(row)?;
    }
    Ok(())
}

/// Makes a database at `draft`. Events keep their ids, and no id that was given is given again.
pub fn copy(source: &Connection, draft: &Path) -> Result<Tally> {
    // This makes SQLite read on in a file that is shorter than its header says.
    unless_unreadable(source.execute_batch("PRAGMA writable_schema = ON"))?;
    let last_id: Option<i64> = value(source, "SELECT seq FROM sqlite_sequence")?;
    let change: Option<i64> = value(source, "SELECT change FROM state")?;
    let cursor: Option<String> = value(source, "SELECT xid_cursor FROM state")?;
    let expected = value(source, "SELECT coalesce(sum(events), 0) FROM usage")?;

    let mut target = schema::open(draft, "MEMORY")?;
    let transaction = target.transaction()?;
    let start = "INSERT INTO sqlite_sequence VALUES ('events', ?)";
    transaction.execute(start, [last_id.unwrap_or(0)])?;
    let mut copied = 0;
    each_readable_row(source, last_id.unwrap_or(i64::MAX), |row| {
        let Ok((event, change)) = event_in(row) else {
            return Ok(());
        };
        let uid = event.actor.uid.map_or(-1, i64::from);
        // The stored text, which may have fields that this release does not know.
        let body = row.get_ref("body")?.as_str()?;
        let values = params![event.id, change, uid, event.last_time_ms, event.count, body];
        let insert = "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)";
        copied += transaction.prepare_cached(insert)?.execute(values)? as u64;
        Ok(())
    })?;
    transaction.execute(
        "UPDATE state SET xid_cursor = ?,
         change = max(?, (SELECT coalesce(max(change), 0) FROM events))",
        params![cursor, change.unwrap_or(0)],
    )?;
    transaction.commit()?;
    Ok(Tally { copied, expected })
}

/// In the order of ids, each once.
fn each_readable_row(
    source: &Connection,
    last_id: i64,
    mut take: impl FnMut(&Row<'_>) -> Result<()>,
) -> Result<()> {
    let query = format!("SELECT {COLUMNS} FROM events WHERE id >= ? ORDER BY id");
    let Some(mut statement) = unless_unreadable(source.prepare(&query))? else {
        return Ok(());
    };
    let (mut next, mut failures) = (1_i64, 0);
    while next <= last_id && next < i64::MAX {
        let mut rows = statement.query([next])?;
        while let Some(row) = unless_unreadable(rows.next())? {
            let Some(row) = row else {
                return Ok(());
            };
            let id = row.get("id")?;
            // Damage can make up an id, which must not hide the true ones after it.
            if (next..=last_id).contains(&id) {
                take(row)?;
                (next, failures) = (id.saturating_add(1), 0);
            }
        }
        next = next.saturating_add(2_i64.saturating_pow(failures / TRIES_PER_STRIDE));
        failures += 1;
    }
    Ok(())
}

fn value<T: FromSql>(source: &Connection, query: &str) -> Result<Option<T>> {
    unless_unreadable(source.query_row(query, [], |row| row.get(0)))
}

/// An error that may pass stays one, or sound events would be left behind.
fn unless_unreadable<T>(outcome: rusqlite::Result<T>) -> Result<Option<T>> {
    use ErrorCode::{CannotOpen, DatabaseBusy, DatabaseLocked, DiskFull, OutOfMemory};
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.sqlite_error_code() {
            Some(CannotOpen | DatabaseBusy | DatabaseLocked | DiskFull | OutOfMemory) => {
                Err(error.into())
            }
            _ => Ok(None),
        },
    }
}
