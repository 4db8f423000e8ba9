CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Rises over the whole table, with each insertion and each change of a count.
    change INTEGER NOT NULL,
    -- -1 if the user is not known.
    uid INTEGER NOT NULL,
    last_time_ms INTEGER NOT NULL,
    count INTEGER NOT NULL,
    -- The event as JSON. For id, count and last time, the columns hold.
    body TEXT NOT NULL
) STRICT;
CREATE INDEX events_by_change ON events (change, last_time_ms);
CREATE INDEX events_by_time ON events (last_time_ms);
CREATE INDEX events_of_user ON events (uid, id, last_time_ms);
CREATE INDEX events_of_user_by_change ON events (uid, change, last_time_ms);

CREATE TABLE usage (
    uid INTEGER PRIMARY KEY,
    events INTEGER NOT NULL,
    bytes INTEGER NOT NULL
) STRICT;
CREATE TRIGGER count_insertion AFTER INSERT ON events BEGIN
    INSERT INTO usage VALUES (new.uid, 1, length(CAST(new.body AS BLOB)))
    ON CONFLICT (uid) DO UPDATE SET events = events + 1, bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER count_deletion AFTER DELETE ON events BEGIN
    UPDATE usage SET events = events - 1, bytes = bytes - length(CAST(old.body AS BLOB))
    WHERE uid = old.uid;
    DELETE FROM usage WHERE uid = old.uid AND events = 0;
END;

-- One row.
CREATE TABLE state (
    change INTEGER NOT NULL,
    -- How far the sources of Xids have been read, as JSON.
    xid_cursor TEXT
) STRICT;
INSERT INTO state VALUES (0, NULL);
