//! Parses Ansible's YAML inventory format.

use serde_json::Value;

use super::inventory::{AnsibleInventory, Variable, Variables, add_location};
use crate::{
    import::yaml::{self, OrderedValue},
    model::{Error, Result},
};

pub fn parse_yaml(file_name: &str, text: &str) -> Result<AnsibleInventory> {
    let Ok([OrderedValue::Mapping(groups)]) = <[_; 1]>::try_from(yaml::parse_documents(file_name, text)?)
    else {
        return Err(Error::new(
            format!("{file_name} is not one YAML document with a mapping of groups"),
            "pass the file that you pass to `ansible-playbook -i`",
        ));
    };
    if groups
        .iter()
        .any(|(key, value)| key == "plugin" && matches!(value, OrderedValue::Other(Value::String(_))))
    {
        return Err(Error::new(
            format!("{file_name} configures a dynamic inventory plugin"),
            "save its hosts with `ansible-inventory -i FILE --list --yaml`, and import that file",
        ));
    }
    let mut inventory = AnsibleInventory::new(file_name);
    for (name, group) in groups {
        if matches!(&group, OrderedValue::Other(value) if !value.is_null()) {
            inventory.ignored_keys.push(name);
        } else {
            parse_group(&mut inventory, &name, group).map_err(|error| add_location(file_name, error))?;
        }
    }
    Ok(inventory)
}

/// Returns the entries of the mapping at the key path `path`. Null is an empty mapping.
fn list_entries(path: &str, value: OrderedValue) -> Result<Vec<(String, OrderedValue)>> {
    match value {
        OrderedValue::Mapping(entries) => Ok(entries),
        OrderedValue::Other(Value::Null) => Ok(Vec::new()),
        OrderedValue::Other(_) => Err(Error::new(
            format!("`{path}` is not a mapping"),
            "write each entry under it as `name:` without a dash, and check its indentation",
        )),
    }
}

fn parse_variables(inventory: &AnsibleInventory, path: &str, value: OrderedValue) -> Result<Variables> {
    let entries = list_entries(path, value)?.into_iter();
    Ok(entries.map(|(name, value)| (name, Variable::new(value.into(), &inventory.file_name))).collect())
}

fn parse_group(inventory: &mut AnsibleInventory, name: &str, group: OrderedValue) -> Result<()> {
    inventory.add_group(name)?;
    for (key, section) in list_entries(name, group)? {
        let path = format!("{name}.{key}");
        // Ansible reads `hosts: node1` as one entry.
        let section = match section {
            OrderedValue::Other(Value::String(member)) if key != "vars" => {
                OrderedValue::Mapping(vec![(member, OrderedValue::Other(Value::Null))])
            }
            section => section,
        };
        match key.as_str() {
            "vars" => {
                let variables = parse_variables(inventory, &path, section)?;
                inventory.add_group(name)?.variables.extend(variables);
            }
            "hosts" => {
                for ((pattern, host), entry_number) in list_entries(&path, section)?.into_iter().zip(1..) {
                    let variables = parse_variables(inventory, &format!("{path}.{pattern}"), host)?;
                    let added = inventory.add_hosts(name, &pattern, variables);
                    added
                        .map_err(|error| add_location(&format!("entry {entry_number} of `{path}`"), error))?;
                }
            }
            "children" => {
                for (child_name, child) in list_entries(&path, section)? {
                    parse_group(inventory, &child_name, child)?;
                    inventory.add_group(&child_name)?.parents.insert(name.into());
                }
            }
            _ => inventory.ignored_keys.push(path),
        }
    }
    Ok(())
}
