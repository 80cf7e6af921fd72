//! The definition of inventory tables whose keys all have defaults.

/// Defines a table whose keys are all optional. Keys with default values are not serialized.
macro_rules! optional_table {
    ($(#[$attribute:meta])* $name:ident { $($(#[$doc:meta])* $key:ident: $type:ty,)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields, expecting = "a table")]
        pub struct $name {
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $key: $type,)*
        }
    };
}

pub(super) use optional_table;

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
