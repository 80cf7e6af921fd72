//! Value types that every layer shares. Each is validated once, when it is parsed.

mod adoption_phase;
mod credential_key;
mod dag;
mod digest;
mod endpoint;
mod error;
mod error_kind;
mod json_pointer;
mod names;
mod observed;
mod quantity;
mod redaction;
mod release;
mod secret;
mod terminal;
mod version;

pub use adoption_phase::AdoptionPhase;
pub use credential_key::is_credential_key;
pub use dag::{Dag, Edge, Pool, Priority, RowKey, Task, TaskId};
pub use digest::Digest;
pub use endpoint::{Endpoint, HostName};
pub use error::{Context, Error, Result, take_last_lines};
pub use error_kind::ErrorKind;
pub use json_pointer::escape_pointer_segment;
pub use names::{AddonName, ClusterName, NodeName, Role, find_closest_match};
pub use observed::Observed;
pub use quantity::parse_quantity;
pub use redaction::{Redactor, remove_mask_ids};
pub use release::{
    Arch, Artifact, COMPONENTS, Component, HELM, ON_DEMAND_COMPONENTS, POLICY_ENGINE, Release,
};
pub use secret::Secret;
pub use terminal::{PtyRequest, WindowSize, escape_control_characters};
pub use version::Version;

/// Implements `Serialize`, `Deserialize` and `JsonSchema` as a string, through `Display` and `FromStr`.
macro_rules! impl_string_serde {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
                String::deserialize(input)?.trim().parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }
    };
}
pub(crate) use impl_string_serde;
