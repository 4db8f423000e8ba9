//! Reading events, in pages of bounded size.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};
use gpusafe_control::{Event, Filter, Page, Position};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rusqlite::{Connection, OpenFlags, Params, Row, params};

use super::{Store, salvage};

/// What [`event_in`] needs.
pub const COLUMNS: &str = "id, change, last_time_ms, count, body";
/// A page ends with the event that takes it past this size.
const PAGE_BYTES: usize = 64 << 10;
const IDLE_READERS: usize = 4;

/// The connections that only read. They are taken after the writer's lock, never before.
pub struct Readers {
    path: PathBuf,
    /// Held for reading while a connection is in use.
    gate: RwLock<()>,
    idle: Mutex<Vec<Connection>>,
    damage: AtomicBool,
}

impl Readers {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            gate: RwLock::default(),
            idle: Mutex::default(),
            damage: AtomicBool::default(),
        }
    }

    /// Closes them all. None opens while the guard lives.
    pub fn shut_out(&self) -> RwLockWriteGuard<'_, ()> {
        let alone = self.gate.write();
        self.idle.lock().clear();
        alone
    }

    pub fn met_damage(&self) -> bool {
        self.damage.load(Ordering::Relaxed)
    }

    pub fn note_damage(&self) {
        self.damage.store(true, Ordering::Relaxed);
    }

    pub fn forget_damage(&self) {
        self.damage.store(false, Ordering::Relaxed);
    }

    /// With a new connection, which has no page in its cache.
    pub fn read_afresh<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let _shared = self.gate.read();
        self.watch(|| work(&self.connect()?))
    }

    fn read<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let _shared = self.gate.read();
        let idle = self.idle.lock().pop();
        let reader = idle.map_or_else(|| self.connect(), Ok)?;
        let result = self.watch(|| work(&reader))?;
        let mut idle = self.idle.lock();
        if idle.len() < IDLE_READERS {
            idle.push(reader);
        }
        Ok(result)
    }

    fn connect(&self) -> Result<Connection> {
        Ok(Connection::open_with_flags(
            &self.path,
            OpenFlags::SQLITE_OPEN_READ_ONLY,
        )?)
    }

    fn watch<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().inspect_err(|error| {
            if salvage::is_damage(error) {
                self.note_damage();
            }
        })
    }
}

impl Store {
    /// The event `id`, if it is that of `uid` or none is given.
    pub fn event(&self, id: u64, uid: Option<u32>) -> Result<Option<Event>> {
        let clause = format!("{} AND id = ?2", of_user(uid));
        let found = self.read(|reader| select(reader, &clause, params![uid, signed(id)]))?;
        Ok(found.into_iter().next().map(|(event, _)| event))
    }

    /// The last `count` events, oldest first. The writer asks too, so this starts no rebuild.
    pub(super) fn last(&self, count: u32, uid: Option<u32>) -> Result<Vec<Event>> {
        let clause = format!("{} ORDER BY change DESC LIMIT ?2", of_user(uid));
        let found = self
            .readers
            .read(|reader| select(reader, &clause, params![uid, count]));
        let found = found.map_err(|cause| self.explain_read(cause))?;
        Ok(found.into_iter().rev().map(|(event, _)| event).collect())
    }

    pub fn page(&self, filter: Filter, after: Position) -> Result<Page> {
        self.read(|reader| {
            let snapshot = reader.unchecked_transaction()?;
            let latest: u64 =
                snapshot.query_row("SELECT change FROM state", [], |row| row.get(0))?;
            let (order, start) = match after {
                Position::Id(id) => ("id", id),
                // A position from the future belongs to a file that has since been replaced.
                Position::Change(change) => ("change", if change > latest { 0 } else { change }),
            };
            // The `+` keeps SQLite to the index that gives the order.
            let clause = format!(
                "{} AND {order} > ?2 AND +last_time_ms >= ?3 ORDER BY {order}",
                of_user(filter.uid)
            );
            let values = params![filter.uid, signed(start), signed(filter.since_ms)];
            let found = select(&snapshot, &clause, values)?;
            let next = match (after, found.last()) {
                (Position::Id(_), last) => Position::Id(last.map_or(start, |(event, _)| event.id)),
                (_, last) => Position::Change(last.map_or(latest, |(_, change)| *change)),
            };
            let events = found.into_iter().map(|(event, _)| event).collect();
            Ok(Page { events, next })
        })
    }

    pub fn xid_cursor(&self) -> Result<Option<String>> {
        let query = "SELECT xid_cursor FROM state";
        self.read(|reader| Ok(reader.query_row(query, [], |row| row.get(0))?))
    }

    /// Gives the writer one chance to mend the file.
    fn read<T>(&self, work: impl Fn(&Connection) -> Result<T>) -> Result<T> {
        let outcome = self.readers.read(&work).or_else(|_| {
            self.tidy_if_due();
            self.readers.read(&work)
        });
        outcome.map_err(|cause| self.explain_read(cause))
    }

    /// Before the first write there may be no tables, and the writer knows best why.
    fn explain_read(&self, cause: anyhow::Error) -> anyhow::Error {
        let path = self.readers.path.display();
        let own = || cause.context(format!("cannot read events from {path}"));
        self.problem().map_or_else(own, |problem| anyhow!(problem))
    }
}

/// The condition on the first parameter, in a form that can use an index.
fn of_user(uid: Option<u32>) -> &'static str {
    uid.map_or("?1 IS NULL", |_| "uid = ?1")
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// At most a page of events, each with its number of change.
fn select(reader: &Connection, clause: &str, values: impl Params) -> Result<Vec<(Event, u64)>> {
    let query = format!("SELECT {COLUMNS} FROM events WHERE {clause}");
    let mut statement = reader.prepare_cached(&query)?;
    let mut rows = statement.query(values)?;
    let (mut events, mut bytes) = (Vec::new(), 0);
    while bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        events.push(event_in(row)?);
        bytes += row.get_ref("body")?.as_bytes()?.len();
    }
    Ok(events)
}

/// The event in a row of [`COLUMNS`], and its number of change.
pub fn event_in(row: &Row<'_>) -> Result<(Event, u64)> {
    let event = Event {
        id: row.get("id")?,
        last_time_ms: row.get("last_time_ms")?,
        count: row.get("count")?,
        ..serde_json::from_str(row.get_ref("body")?.as_str()?)?
    };
    Ok((event, row.get("change")?))
}
