//! Random keys and identifiers.

use crate::model::{Context, Result};

pub fn generate_random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).or_internal_error("there is no source of randomness")?;
    Ok(bytes)
}

/// Returns 16 random hexadecimal digits.
pub fn generate_random_id() -> Result<String> {
    generate_random_bytes::<8>().map(hex::encode)
}
