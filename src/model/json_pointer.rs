//! JSON pointers (RFC 6901).

/// Escapes `key` for use as one segment of a pointer.
pub fn escape_pointer_segment(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}
