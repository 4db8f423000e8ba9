//! What a program can set on a function, which the function that stands in for it must have too.

use crate::cuda::driver::{cuFuncGetAttribute, cuFuncSetAttribute, cuFuncSetCacheConfig};
use crate::cuda::{Function, function_attribute as attribute, get};

const SETTINGS: [u32; 7] = [
    attribute::MAX_DYNAMIC_SHARED_BYTES,
    attribute::SHARED_CARVEOUT,
    attribute::NON_PORTABLE_CLUSTER_SIZE,
    attribute::CLUSTER[0],
    attribute::CLUSTER[1],
    attribute::CLUSTER[2],
    attribute::CLUSTER_SCHEDULING,
];

/// `cache_config` cannot be read back; zero leaves it. A function that refuses a setting may fail to
/// launch, and then the original runs.
#[cold]
pub fn copy(from: Function, to: Function, cache_config: u32) {
    if cache_config != 0 {
        let _ = cuFuncSetCacheConfig(to, cache_config);
    }
    for setting in SETTINGS {
        let value_of = |function| get(|value| cuFuncGetAttribute(value, setting, function));
        if let Ok(value) = value_of(from)
            && value_of(to) != Ok(value)
        {
            let _ = cuFuncSetAttribute(to, setting, value);
        }
    }
}
