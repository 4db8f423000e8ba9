//! Retention, paging and unusable files.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};

use gpusafe_control::{Actor, Filter, Incident, Position};
use gpusafe_report::{Detector, Finding, Kind};
use rusqlite::Connection;
use tempfile::{TempDir, tempdir};

use super::*;
use crate::clock;

fn event(uid: u32, note_bytes: usize) -> Event {
    let mut finding = Box::new(Finding::new(Kind::OutOfBounds, Detector::ExactCheck));
    finding.notes.push("x".repeat(note_bytes));
    Event {
        id: 0,
        time_ms: clock::wall_ms(),
        last_time_ms: clock::wall_ms(),
        count: 1,
        gpu: None,
        actor: Actor {
            uid: Some(uid),
            ..Actor::default()
        },
        incident: Incident::Finding { finding },
    }
}

fn filled(retention: Retention, events: impl IntoIterator<Item = Event>) -> (Store, TempDir) {
    let folder = tempdir().unwrap();
    let store = Store::open(folder.path(), retention).unwrap();
    let events = Vec::from_iter(events);
    let fill = |batch: &mut Batch| events.iter().try_for_each(|it| batch.insert(it).map(drop));
    store.write(fill).unwrap();
    (store, folder)
}

fn ids(store: &Store, filter: Filter, mut after: Position) -> Vec<u64> {
    let mut ids = Vec::new();
    loop {
        let page = store.page(filter, after).unwrap();
        if page.events.is_empty() {
            return ids;
        }
        ids.extend(page.events.iter().map(|event| event.id));
        after = page.next;
    }
}

fn all_ids(store: &Store) -> Vec<u64> {
    ids(store, Filter::default(), Position::Id(0))
}

#[test]
fn a_flood_displaces_only_the_events_of_its_own_user() {
    let usual = Retention::default();
    for retention in [
        Retention { events: 4, ..usual },
        Retention {
            bytes: 35_000,
            ..usual
        },
    ] {
        let flood = (0..99).map(|_| event(2, 10_000));
        let (store, _folder) = filled(retention, [event(1, 0)].into_iter().chain(flood));
        assert_eq!(all_ids(&store), [1, 98, 99, 100]);
    }
}

#[test]
fn old_events_expire_and_their_ids_are_not_used_again() {
    let old = Event {
        last_time_ms: clock::wall_ms() - 91 * 24 * 3_600_000,
        ..event(1, 0)
    };
    let (store, _folder) = filled(Retention::default(), [event(1, 0), old]);
    store.append(&event(1, 0)).unwrap();
    assert_eq!(all_ids(&store), [1, 3]);
}

#[test]
fn pages_are_bounded_and_hold_each_match_once() {
    let events = (0..100).map(|index| event(index % 2, 5000));
    let (store, _folder) = filled(Retention::default(), events);
    let mut filter = Filter::default();
    assert!(store.page(filter, Position::Id(0)).unwrap().events.len() < 20);
    filter.uid = Some(1);
    for start in [
        Position::Id(0),
        Position::Change(0),
        Position::Change(u64::MAX),
    ] {
        assert_eq!(
            ids(&store, filter, start),
            Vec::from_iter((2..=100).step_by(2))
        );
    }
    filter.since_ms = u64::MAX;
    assert!(ids(&store, filter, Position::Id(0)).is_empty());
    assert_eq!(store.event(2, Some(0)).unwrap(), None);
    assert_eq!(store.event(2, Some(1)).unwrap().unwrap().id, 2);
}

#[test]
fn recent_events_follow_each_write_and_then_need_no_disk() {
    let retention = Retention {
        events: 3,
        ..Retention::default()
    };
    let (store, _folder) = filled(retention, [event(1, 0), event(2, 0), event(1, 0)]);
    let recent = |uid| Vec::from_iter(store.recent(uid).unwrap().iter().map(|event| event.id));
    assert_eq!(recent(Some(1)), [1, 3]);
    store.append(&event(1, 0)).unwrap();
    drop(store.readers.shut_out());
    fs::remove_file(store.folder.database()).unwrap();
    assert_eq!((recent(Some(1)), recent(None)), (vec![3, 4], vec![2, 3, 4]));
    assert!(store.recent(Some(2)).is_err());
}

#[test]
fn an_oversized_event_is_refused_and_no_fault_of_the_store() {
    let (store, _folder) = filled(Retention::default(), []);
    let error = store.append(&event(1, MAX_EVENT_BYTES)).unwrap_err();
    assert!(error.to_string().contains("at most 262144 bytes"));
    assert_eq!(store.problem(), None);
}

#[test]
fn the_file_is_private_and_an_unusable_one_is_kept() {
    let (store, folder) = filled(Retention::default(), []);
    let reopen = || Store::open(folder.path(), Retention::default());
    let failure = || one_line(&reopen().err().unwrap());
    assert!(failure().contains("another gpusafed uses it"));

    let path = store.folder.database();
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o600
    );
    drop(store);
    let bump = |file: Connection| file.pragma_update(None, "user_version", 2);
    Connection::open(&path).and_then(bump).unwrap();
    assert!(failure().contains("schema version 2"));

    fs::write(&path, [b'x'; 4096]).unwrap();
    let store = reopen().unwrap();
    assert_eq!(store.append(&event(1, 0)).unwrap(), 1);
    assert_eq!(fs::read(&store.set_aside()[0]).unwrap(), [b'x'; 4096]);
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

/// The file of a store with 60 events, some of which take several pages.
fn sound_file() -> Vec<u8> {
    let events = (0..60).map(|index| event(index % 2, if index % 20 == 0 { 9000 } else { 300 }));
    let (store, _folder) = filled(Retention::default(), events);
    store.write(|batch| batch.set_xid_cursor("here")).unwrap();
    store.close().unwrap();
    fs::read(store.folder.database()).unwrap()
}

fn opened(file: &[u8]) -> (Store, TempDir) {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("events.db"), file).unwrap();
    (
        Store::open(folder.path(), Retention::default()).unwrap(),
        folder,
    )
}

#[test]
fn whichever_page_is_damaged_the_rest_is_saved_and_the_store_goes_on() {
    const PAGE: usize = 4096;
    let sound = sound_file();
    let (mut total_losses, mut cursors_lost, mut ids_reused) = (0, 0, 0);
    for page in 0..sound.len() / PAGE {
        let mut file = sound.clone();
        file[page * PAGE..][..PAGE].fill(0xa5);
        let (store, _folder) = opened(&file);
        store.check();
        let [kept] = &store.set_aside()[..] else {
            panic!("the damage to page {page} was missed");
        };
        assert_eq!(fs::read(kept).unwrap()[page * PAGE..][..PAGE], [0xa5; PAGE]);
        store.readers.read_afresh(salvage::check).unwrap();

        let saved = all_ids(&store).len();
        assert!(saved == 0 || saved >= 50, "page {page}: {saved}");
        total_losses += usize::from(saved == 0);
        cursors_lost += usize::from(store.xid_cursor().unwrap().is_none());
        ids_reused += usize::from(store.append(&event(1, 0)).unwrap() != 61);
        assert_eq!(store.problem(), None);
    }
    // The first page names all tables. Besides it, each of these has one page that it hangs on.
    assert_eq!((total_losses, cursors_lost, ids_reused), (2, 2, 1));
}

#[test]
fn a_file_that_was_cut_short_keeps_its_start() {
    let sound = sound_file();
    let (store, _folder) = opened(&sound[..sound.len() - 3 * 4096]);
    store.check();
    assert!((40..60).contains(&all_ids(&store).len()));
    assert_eq!(store.append(&event(1, 0)).unwrap(), 61);
}

#[test]
fn a_reader_that_meets_a_garbled_event_gets_all_the_others() {
    let sound = sound_file();
    let (store, _folder) = opened(&sound);
    let at = sound.windows(6).rposition(|it| it == b"\"kind\"").unwrap();
    let file = fs::File::options()
        .write(true)
        .open(store.folder.database());
    file.unwrap().write_all_at(b"?", at as u64).unwrap();
    drop(store.readers.shut_out());
    // The writer's cache may still hold the sound page.
    assert!(all_ids(&store).len() >= 59);
    assert_eq!(store.set_aside().len(), 1);

    fs::remove_file(&store.set_aside()[0]).unwrap();
    store.tidy_if_due();
    assert!(store.set_aside().is_empty());
}

#[test]
fn events_outlast_the_loss_of_their_files() {
    let losses: [fn(&Path) -> io::Result<()>; 4] = [
        |folder| fs::remove_dir_all(folder),
        |folder| fs::remove_file(folder.join("events.db")),
        |folder| fs::remove_file(folder.join("events.db-wal")),
        |folder| {
            fs::write(folder.join("other"), "another file")?;
            fs::rename(folder.join("other"), folder.join("events.db"))
        },
    ];
    for (index, lose) in losses.into_iter().enumerate() {
        let (store, folder) = filled(Retention::default(), [event(1, 0)]);
        lose(folder.path()).unwrap();
        assert_eq!(store.append(&event(1, 0)).unwrap(), 2);
        assert!(Store::open(folder.path(), Retention::default()).is_err());
        if index == 3 {
            assert_eq!(fs::read(&store.set_aside()[0]).unwrap(), b"another file");
        }
        drop(store);
        let store = Store::open(folder.path(), Retention::default()).unwrap();
        assert_eq!(all_ids(&store), [1, 2], "{index}");
    }
}

#[test]
fn nothing_is_acknowledged_while_the_folder_cannot_be_made_again() {
    let (store, folder) = filled(Retention::default(), [event(1, 0)]);
    fs::remove_dir_all(&folder).unwrap();
    fs::write(&folder, "in the way").unwrap();
    store.append(&event(1, 0)).unwrap_err();
    assert!(store.problem().unwrap().contains("restart gpusafed"));
    fs::remove_file(&folder).unwrap();
    store.tidy_if_due();
    assert_eq!((store.problem(), all_ids(&store)), (None, vec![1]));
}
