//! The roles are embedded in the binary, so a new file under `roles/` must trigger a rebuild.

fn main() {
    println!("cargo::rerun-if-changed=roles");
}
