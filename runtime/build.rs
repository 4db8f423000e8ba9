//! The cache of compiled modules tells one build of the library from another by its build ID.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,--build-id=sha1");
    println!("cargo::rerun-if-changed=build.rs");
}
