//! One transaction on the store, and the retention that ends each.

use anyhow::Result;
use gpusafe_control::Event;
use rusqlite::{Connection, Transaction, TransactionBehavior, params};

use crate::clock;

const DAY_MS: u64 = 24 * 60 * 60 * 1000;

/// How much is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub days: u64,
    pub events: u64,
    /// Of the events' JSON. The file is somewhat larger.
    pub bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            days: 90,
            events: 100_000,
            bytes: 256 << 20,
        }
    }
}

impl Retention {
    /// Whether the store holds anything that it should not.
    pub(super) fn is_exceeded(self, connection: &Connection) -> Result<bool> {
        let query = "SELECT coalesce(sum(events), 0), coalesce(sum(bytes), 0),
            EXISTS (SELECT 1 FROM events WHERE last_time_ms < ?) FROM usage";
        let (events, bytes, expired): (u64, u64, bool) =
            connection.query_row(query, [self.oldest_ms()], |row| row.try_into())?;
        Ok(events > self.events || bytes > self.bytes || expired)
    }

    fn oldest_ms(self) -> u64 {
        clock::wall_ms().saturating_sub(self.days.saturating_mul(DAY_MS))
    }
}

/// Changes that reach the disk together, or not at all.
pub struct Batch<'a> {
    transaction: Transaction<'a>,
    change: u64,
}

impl<'a> Batch<'a> {
    pub(super) fn begin(connection: &'a mut Connection) -> Result<Self> {
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // An empty batch must also write, or it would pass on a full disk.
        let begin = "UPDATE state SET change = change + 1 RETURNING change";
        let change = transaction.query_row(begin, [], |row| row.get(0))?;
        Ok(Self {
            transaction,
            change,
        })
    }

    /// Returns the id that `event` is given.
    pub fn insert(&mut self, event: &Event) -> Result<u64> {
        self.change += 1;
        let id = (self.transaction)
            .prepare_cached("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)")?
            .insert(params![
                self.change,
                event.actor.uid.map_or(-1, i64::from),
                event.last_time_ms,
                event.count,
                serde_json::to_string(event)?,
            ])?;
        Ok(id.try_into()?)
    }

    /// Stores the count and last time of `event`, or all of it if it is new or was dropped.
    pub fn save(&mut self, event: &Event) -> Result<u64> {
        self.change += 1;
        let update = "UPDATE events SET change = ?, last_time_ms = ?, count = ? WHERE id = ?";
        let values = [self.change, event.last_time_ms, event.count, event.id];
        let updated = self.transaction.prepare_cached(update)?.execute(values)?;
        match updated {
            0 => self.insert(event),
            _ => Ok(event.id),
        }
    }

    pub fn set_xid_cursor(&mut self, cursor: &str) -> Result<()> {
        (self.transaction).execute("UPDATE state SET xid_cursor = ?", [cursor])?;
        Ok(())
    }

    /// Deletes up to `limit` events that `retention` does not allow, and returns their number.
    pub(super) fn commit(self, retention: Retention, limit: u64) -> Result<u64> {
        let expire = "DELETE FROM events WHERE id IN
            (SELECT id FROM events WHERE last_time_ms < ? LIMIT ?)";
        let values = [retention.oldest_ms(), limit.min(i64::MAX.cast_unsigned())];
        let mut deleted = self.transaction.prepare_cached(expire)?.execute(values)? as u64;
        deleted += self.trim("events", retention.events, limit - deleted)?;
        deleted += self.trim("bytes", retention.bytes, limit - deleted)?;
        (self.transaction).execute("UPDATE state SET change = ?", [self.change])?;
        self.transaction.commit()?;
        Ok(deleted)
    }

    /// Takes from whoever holds most, so that one user's flood cannot wash out another's events.
    fn trim(&self, measure: &str, allowed: u64, limit: u64) -> Result<u64> {
        let total = format!("SELECT coalesce(sum({measure}), 0) FROM usage");
        let mut total = self.transaction.prepare_cached(&total)?;
        let mut drop_one = self.transaction.prepare_cached(&format!(
            "DELETE FROM events WHERE id = (SELECT min(id) FROM events
             WHERE uid = (SELECT uid FROM usage ORDER BY {measure} DESC LIMIT 1))"
        ))?;
        let mut deleted = 0;
        while deleted < limit
            && total.query_row([], |row| row.get::<_, u64>(0))? > allowed
            && drop_one.execute([])? > 0
        {
            deleted += 1;
        }
        Ok(deleted)
    }
}
