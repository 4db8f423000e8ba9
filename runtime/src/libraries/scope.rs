//! Which library call a thread is in, and so what may be said of the kernels that it launches.

use std::cell::Cell;

/// The calls between NCCL's outermost `ncclGroupStart` and its end, which launches their kernels.
#[derive(Clone, Copy)]
struct Group {
    depth: u32,
    /// Whether all were checked, once there is any.
    checked: Option<bool>,
}

const NO_GROUP: Group = Group {
    depth: 0,
    checked: None,
};

thread_local! {
    /// Whether all operands of the outermost call were checked, while there is such a call.
    static CALL: Cell<Option<bool>> = const { Cell::new(None) };
    static GROUP: Cell<Group> = const { Cell::new(NO_GROUP) };
}

/// Whether this thread is inside a library call whose operands were all found within bounds.
#[inline]
pub fn in_checked_call() -> bool {
    CALL.get() == Some(true)
}

pub(super) fn in_call() -> bool {
    CALL.get().is_some()
}

/// Runs `call` as the outermost call.
pub(super) fn within<T>(checked: bool, call: impl FnOnce() -> T) -> T {
    CALL.set(Some(checked));
    let result = call();
    CALL.set(None);
    result
}

pub(super) fn start_group() {
    let group = GROUP.get();
    GROUP.set(Group {
        depth: group.depth.saturating_add(1),
        ..group
    });
}

/// Notes a call of NCCL, which may be part of a group.
pub(super) fn join_group(checked: bool) {
    let group = GROUP.get();
    if group.depth > 0 {
        let checked = Some(checked && group.checked != Some(false));
        GROUP.set(Group { checked, ..group });
    }
}

/// Gives whether the group has calls, and all were checked.
pub(super) fn end_group() -> bool {
    let group = GROUP.get();
    GROUP.set(match group.depth {
        0 | 1 => NO_GROUP,
        depth => Group {
            depth: depth - 1,
            ..group
        },
    });
    group.checked == Some(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_checked_only_in_its_own_thread_and_while_it_lasts() {
        let elsewhere = || std::thread::spawn(in_checked_call).join().unwrap();
        assert_eq!(
            within(true, || (in_checked_call(), elsewhere())),
            (true, false)
        );
        assert!(!in_checked_call() && !in_call());
        assert_eq!(
            within(false, || (in_checked_call(), in_call())),
            (false, true)
        );
    }

    #[test]
    fn a_group_is_checked_if_all_its_calls_are() {
        let group = |calls: &[bool]| {
            start_group();
            for &checked in calls {
                start_group();
                join_group(checked);
                end_group();
            }
            end_group()
        };
        assert!(!group(&[false, true]) && !group(&[true, false]) && !group(&[]));
        join_group(false);
        assert!(group(&[true, true]));
    }
}
