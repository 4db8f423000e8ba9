//! What earlier releases wrote still reads whole.

use serde_json::{Value, json};

use super::*;

/// A summary from before launches were counted by operands.
const SUMMARY: &str = r#"{"version":1,"type":"summary","processes":1,"incomplete":0,"findings":1,"repeats":2,"suppressed":3,"unprinted":0,"kernels":{"_Z5scalePfi":{"proved":1,"exact":2,"partial":3,"guarded":4,"reason":"no PTX","accesses":{"safe":1,"checked":2,"hoisted":3,"unchecked":4,"provable":5}}},"notes":["guards are coarse"],"memory":{"allocations":2,"frees":1,"bytes":8000,"largest":4000,"peak_bytes":8000,"peak_overhead":96}}"#;

#[test]
fn a_summary_without_operands_has_none_and_loses_nothing() {
    let record: Record = serde_json::from_str(SUMMARY).unwrap();
    let mut expected: Value = serde_json::from_str(SUMMARY).unwrap();
    expected["kernels"]["_Z5scalePfi"]["operands"] = json!(0);
    assert_eq!(
        serde_json::from_str::<Value>(&record.to_line()).unwrap(),
        expected
    );
}
