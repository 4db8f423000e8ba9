//! The latest events, kept in memory so that `status` need not wait for a busy disk.

use std::collections::HashMap;

use anyhow::Result;
use gpusafe_control::Event;
use parking_lot::Mutex;

use super::Store;

const EVENTS: u32 = 10;
/// Every write reads each view again, so there are few.
const MAX_VIEWS: usize = 16;

/// What each user who has asked may see.
pub(super) type Views = Mutex<HashMap<Option<u32>, View>>;

pub(super) struct View {
    /// The value of [`Store::writes`] that it holds for.
    writes: u64,
    events: Vec<Event>,
}

impl Store {
    /// The last few events of one user or of all, oldest first.
    pub fn recent(&self, uid: Option<u32>) -> Result<Vec<Event>> {
        let writes = self.writes();
        if let Some(view) = self.views.lock().get(&uid).filter(|it| it.writes >= writes) {
            return Ok(view.events.clone());
        }
        self.read_view(uid, writes)
    }

    /// Brings the views up to date, before the count of writes goes up to `writes`.
    pub(super) fn refresh_views(&self, writes: u64) {
        let users: Vec<u32> = self.views.lock().keys().flatten().copied().collect();
        for uid in users.into_iter().map(Some).chain([None]) {
            // A view that stays behind is read again, and its asker gets the error.
            let _ = self.read_view(uid, writes);
        }
    }

    fn read_view(&self, uid: Option<u32>, writes: u64) -> Result<Vec<Event>> {
        let events = self.last(EVENTS, uid)?;
        let mut views = self.views.lock();
        if views.len() > MAX_VIEWS {
            views.retain(|uid, _| uid.is_none());
        }
        if views.get(&uid).is_none_or(|it| it.writes < writes) {
            let events = events.clone();
            views.insert(uid, View { writes, events });
        }
        Ok(events)
    }
}
