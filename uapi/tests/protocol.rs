//! Frames as they come from a peer that is slow, of another release, or broken.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gpusafe_uapi::protocol::{Channel, Error, Hello, MAX_MESSAGE_BYTES, Mode};

const HELLO: Hello = Hello {
    classes: 6,
    mode: Some(Mode::Full),
};
/// If these bytes change, so must the protocol's version.
const HELLO_FRAME: &[u8] = b"GS\x01\x00\x03\x00\x00\x00\x06\x01\x01";

fn pair() -> (UnixStream, Channel) {
    let (raw, framed) = UnixStream::pair().unwrap();
    (raw, Channel::taking_descriptors(framed))
}

#[test]
fn a_frame_has_these_bytes_and_may_come_in_pieces() {
    let (mut raw, mut channel) = pair();
    channel.send(&HELLO, None).unwrap();
    let mut sent = [0; HELLO_FRAME.len()];
    raw.read_exact(&mut sent).unwrap();
    assert_eq!(sent, HELLO_FRAME);
    for byte in sent {
        assert_eq!(channel.buffered::<Hello>().unwrap(), None);
        raw.write_all(&[byte]).unwrap();
        assert!(channel.fill().unwrap());
    }
    assert_eq!(channel.buffered().unwrap(), Some(HELLO));
}

#[test]
fn a_bad_frame_is_refused_by_its_cause() {
    for (frame, cause) in [
        (&b"GET / HTTP/1.1"[..], "not gpusafe's protocol"),
        (br#"{"busy":"this user connects too often"}"#, "too often"),
        (b"GS\x09\x00\x00\x00\x00\x00", "speaks protocol 9"),
        (b"GS\x01\x00\xff\xff\xff\xff", "too long"),
        (b"GS\x01\x00\x02\x00\x00\x00\x06\x07", "cannot be decoded"),
        (
            b"GS\x01\x00\x03\x00\x00\x00\x06\x00\x00",
            "cannot be decoded",
        ),
        (b"GS\x01\x00\x03\x00\x00\x00\x06", "closed"),
    ] {
        let (mut raw, mut channel) = pair();
        raw.write_all(frame).unwrap();
        drop(raw);
        let error = channel.receive::<Hello>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_message_over_the_limit_is_not_sent() {
    let outcome = pair().1.send(&"x".repeat(MAX_MESSAGE_BYTES), None);
    assert!(matches!(outcome, Err(Error::Malformed(_))));
}

#[test]
fn descriptors_come_one_at_a_time() {
    let (raw, mut channel) = pair();
    let (mut sender, file) = (Channel::new(raw), File::open("/dev/null").unwrap());
    let mut pass = |channel: &mut Channel| {
        sender.send(&HELLO, Some(file.as_fd())).unwrap();
        channel.receive::<Hello>()
    };
    assert!(pass(&mut channel).is_ok() && channel.take_descriptor().is_some());
    assert!(pass(&mut channel).is_ok());
    assert!(matches!(pass(&mut channel), Err(Error::Malformed(_))));
}
