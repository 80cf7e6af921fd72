//! The full-access and read-only bearer tokens, which the agent generates on its first start.

use std::path::{Path, PathBuf};

use aws_lc_rs::{constant_time, rand};

use crate::{
    model::{Context, Digest, Error, Result},
    store,
};

const MIN_TOKEN_LENGTH: usize = 32;

/// What a token allows. Each level includes the ones before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    None,
    Read,
    Write,
}

/// The digest of each token. Digests have a fixed length, so comparison takes constant time for any input.
pub struct Tokens([(Permission, String); 2]);

/// The paths of the full-access token and of the read-only token, in that order.
pub fn get_token_paths(private_dir: &Path) -> [PathBuf; 2] {
    ["token", "read-token"].map(|name| private_dir.join(name))
}

impl Tokens {
    pub fn open(private_dir: &Path) -> Result<Self> {
        let [full_token_path, read_token_path] = get_token_paths(private_dir);
        Ok(Self([
            (Permission::Read, load_or_generate_token(&read_token_path)?),
            (Permission::Write, load_or_generate_token(&full_token_path)?),
        ]))
    }

    pub fn get_permission(&self, token: &str) -> Permission {
        let presented_digest = Digest::compute(token).to_string();
        let is_match = |stored_digest: &str| {
            constant_time::verify_slices_are_equal(stored_digest.as_bytes(), presented_digest.as_bytes())
                .is_ok()
        };
        self.0
            .iter()
            .find(|(_, stored_digest)| is_match(stored_digest))
            .map_or(Permission::None, |(permission, _)| *permission)
    }
}

/// Returns the digest of the token in `path`. Generates the token if the file does not exist.
fn load_or_generate_token(path: &Path) -> Result<String> {
    if !path.exists() {
        let mut bytes = [0; 32];
        rand::fill(&mut bytes).or_internal_error("there is no source of randomness")?;
        store::write_private(path, hex::encode(bytes) + "\n")?;
    }
    let text = store::inventory::read_text(path)?;
    if text.trim().len() < MIN_TOKEN_LENGTH {
        return Err(Error::new(
            format!("the token in {} is shorter than {MIN_TOKEN_LENGTH} characters", path.display()),
            "delete the file and restart the agent to generate a new token",
        ));
    }
    Ok(Digest::compute(text.trim()).to_string())
}
