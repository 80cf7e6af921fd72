//! The writer of imported inventories.

use kprov::import::InventoryDraft;
use proptest::prelude::*;

#[test]
fn tables_keys_and_comments_are_rendered_in_order() {
    let mut draft = InventoryDraft::default();
    draft.header.push("Imported.".into());
    let index =
        draft.push_entry("nodes", toml::toml! { roles = ["worker"] name = "w1" ssh = { port = 2222 } });
    draft.add_comment(&["nodes", &index.to_string(), "address"], "Set `address`.");
    draft.add_comment(&["nodes", &index.to_string(), "ssh", "port"], "From the host line.");
    draft.set(&["apiserver", "args", "v"], 2);
    draft.set(&["cluster", "kubernetes"], "1.37.4");
    draft.set(&["cluster", "name"], "prod");
    for name in ["ntp_servers", "bin_dir", "bin_dir"] {
        draft.add_omitted("all.yml", name, "no inventory key");
    }
    let expected = r#"# Imported.

[cluster]
name = "prod"
kubernetes = "1.37.4"

[apiserver.args]
v = 2

[[nodes]]
name = "w1"
# Set `address`.
roles = ["worker"]
# From the host line.
ssh = { port = 2222 }

# Not carried over
#
# all.yml
#   no inventory key: bin_dir, ntp_servers
"#;
    assert_eq!(draft.render(), expected);
}

proptest! {
    #![proptest_config(crate::build_proptest_config(300))]

    #[test]
    fn any_text_round_trips_in_keys_values_and_comments(text in "[\\x00-\\x7f\u{85}\u{2028}\n\r\"'\\\\]{0,24}") {
        let mut draft = InventoryDraft::default();
        draft.header.push(text.clone());
        draft.set(&["groups", &text, "labels", &text], text.as_str());
        draft.add_comment(&["groups", &text], &text);
        let labels = toml::Table::from_iter([(text.clone(), text.as_str().into())]);
        draft.push_entry("nodes", toml::Table::from_iter([("labels".into(), labels.into())]));
        draft.add_comment(&["nodes", "0", "labels", &text], &text);
        draft.add_omitted(&text, &text, &text);
        prop_assert_eq!(draft.render().parse::<toml::Table>().unwrap(), draft.table);
    }
}
