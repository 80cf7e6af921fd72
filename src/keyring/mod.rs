//! The cluster's keys, and the certificates issued with them.

mod import;
mod key_set;
mod keys;
mod names;
mod random;
mod record;
mod rotation;
mod signer;

pub use keys::{Credential, Keyring};
pub use random::{generate_random_bytes, generate_random_id};
pub use record::ClusterRecord;
pub use rotation::NewCa;
pub use signer::Signer;
