//! Loads and renders role templates. Each value is quoted for the template's file type, so that it cannot
//! inject syntax.

mod limits;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use include_dir::{Dir, include_dir};
use minijinja::{
    AutoEscape, Environment, Error as TemplateError, ErrorKind, Output, State, UndefinedBehavior, Value,
    syntax::SyntaxConfig,
};

use self::limits::{MAX_FUEL, MAX_LIST_ITEMS};
use super::spec::RoleSpec;
use crate::{
    inventory::{Cluster, convert_cr_line_ends},
    model::{Context, Error, Result},
};

static EMBEDDED_ROLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/roles");
static BUILTIN_LIBRARY: LazyLock<Result<Arc<RoleLibrary>>> = LazyLock::new(|| {
    let mut roles = BTreeMap::new();
    for directory in EMBEDDED_ROLES.dirs() {
        let name = directory.path().display().to_string();
        let spec = toml::from_str(read_embedded_file(&format!("{name}/role.toml")).unwrap_or_default());
        roles.insert(name.clone(), spec.or_internal_error(format!("the role {name} is not valid"))?);
    }
    RoleLibrary::new(roles, None).map(Arc::new)
});

type Files = Arc<BTreeMap<String, Arc<[u8]>>>;

/// The specs and templates of either the built-in roles or a cluster's custom roles.
pub struct RoleLibrary {
    roles: BTreeMap<String, RoleSpec>,
    environment: Environment<'static>,
    /// The custom roles' files, by `role/name`. `None` for the built-in roles, whose files are embedded.
    custom_files: Option<Files>,
}

impl RoleLibrary {
    pub fn builtin() -> Result<Arc<Self>> {
        BUILTIN_LIBRARY.clone()
    }

    pub fn from_custom_roles(cluster: &Cluster) -> Result<Self> {
        let (mut roles, mut files) = (BTreeMap::new(), BTreeMap::new());
        for role in cluster.custom_roles() {
            let directory = cluster.roles_dir.join(role);
            files.extend(cluster.files_at(&directory).filter_map(|(path, bytes)| {
                Some((format!("{role}/{}", path.strip_prefix(&directory).ok()?.display()), bytes.clone()))
            }));
            let text =
                String::from_utf8_lossy(files.get(&format!("{role}/role.toml")).map_or(&[], |bytes| bytes));
            let text = convert_cr_line_ends(&text).unwrap_or_else(|| text.into_owned());
            roles.insert(role.into(), super::custom::parse_role(role, &directory.join("role.toml"), &text)?);
        }
        Self::new(roles, Some(files.into()))
    }

    fn new(roles: BTreeMap<String, RoleSpec>, custom_files: Option<Files>) -> Result<Self> {
        let syntax =
            SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build();
        let mut environment = Environment::new();
        environment.set_syntax(syntax.or_internal_error("cannot set up templates")?);
        environment.set_undefined_behavior(UndefinedBehavior::Strict);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_formatter(write_quoted);
        if custom_files.is_some() {
            limits::apply_limits(&mut environment);
        }
        // An inline template from role.toml uses its text as its name, so that it is compiled only once.
        let files = custom_files.clone();
        environment.set_loader(move |name| match (name.strip_prefix(INLINE_PREFIX), &files) {
            (Some(text), _) => Ok(Some(text.into())),
            (_, None) => Ok(read_embedded_file(name).map(Into::into)),
            (_, Some(files)) => {
                let text = files.get(name).map(|bytes| String::from_utf8(bytes.to_vec())).transpose();
                text.map_err(|_| {
                    TemplateError::new(
                        ErrorKind::InvalidOperation,
                        "the template is not UTF-8 text; copy it with `source`",
                    )
                })
            }
        });
        Ok(Self { roles, environment, custom_files })
    }

    pub fn is_custom(&self) -> bool {
        self.custom_files.is_some()
    }

    pub fn read_source_file(&self, name: &str) -> Result<Arc<[u8]>> {
        let contents = self.custom_files.as_ref().and_then(|files| files.get(name)).cloned();
        contents
            .ok_or_else(|| Error::new(format!("there is no file roles/{name}"), "check the role's `source`"))
    }

    /// Converts a template error to a user error for a custom role, or to a bug for a built-in role.
    fn map_template_error<T>(&self, result: Result<T, TemplateError>, reason: String) -> Result<T> {
        match result {
            Err(error) if limits::is_out_of_fuel(&error) => Err(Error::new(
                format!("{reason}: it exceeds the limit of {MAX_FUEL} template steps"),
                "reduce its loops and the size of the strings and lists that it builds",
            )
            .with_detail(error.line().map(|line| format!("stopped at line {line}")).unwrap_or_default())),
            _ if self.is_custom() => {
                result.or_error(reason, "correct the template or expression in the custom role")
            }
            _ => result.or_internal_error(reason),
        }
    }

    pub fn get_role(&self, name: &str) -> Result<&RoleSpec> {
        self.roles.get(name).ok_or_else(|| Error::internal(format!("there is no role {name}")))
    }

    pub fn render_file(&self, name: &str, context: &Value) -> Result<String> {
        let rendered =
            self.environment.get_template(name).and_then(|template| template.render(context.clone()));
        self.map_template_error(rendered, format!("cannot render {}", name.trim_start_matches(INLINE_PREFIX)))
    }

    pub fn render_string(&self, text: &str, context: &Value) -> Result<String> {
        if text.contains('{') {
            self.render_file(&format!("{INLINE_PREFIX}{text}"), context)
        } else {
            Ok(text.into())
        }
    }

    pub fn evaluate(&self, expression: &str, context: &Value) -> Result<Value> {
        let value = self
            .environment
            .compile_expression_owned(expression.to_owned())
            .and_then(|compiled| compiled.eval(context.clone()));
        self.map_template_error(value, format!("cannot evaluate {expression}"))
    }

    pub fn evaluate_list(&self, expression: &str, context: &Value) -> Result<Vec<Value>> {
        let items = self.map_template_error(
            self.evaluate(expression, context)?.try_iter(),
            format!("{expression} is not a list"),
        )?;
        if !self.is_custom() {
            return Ok(items.collect());
        }
        let items: Vec<_> = items.take(MAX_LIST_ITEMS + 1).collect();
        if items.len() > MAX_LIST_ITEMS {
            return Err(Error::new(
                format!("{expression} exceeds the limit of {MAX_LIST_ITEMS} items"),
                "shorten the list in your role's `each`",
            ));
        }
        Ok(items)
    }

    pub fn is_expression_node_independent(&self, expression: &str) -> bool {
        let variables = self
            .environment
            .compile_expression_owned(expression.to_owned())
            .map(|compiled| compiled.undeclared_variables(false));
        variables.is_ok_and(|variables| variables.iter().all(|variable| variable == "cluster"))
    }

    /// Whether a template renders the same for every node.
    pub fn is_node_independent(&self, name: &str) -> bool {
        let variables =
            self.environment.get_template(name).map(|template| template.undeclared_variables(false));
        variables.is_ok_and(|variables| variables.iter().all(|variable| variable == "cluster"))
    }
}

/// The name prefix of a template whose source is the rest of its name.
const INLINE_PREFIX: &str = "inline:";

fn read_embedded_file(path: &str) -> Option<&'static str> {
    EMBEDDED_ROLES.get_file(path)?.contents_utf8()
}

/// Writes `value` quoted for the template's file extension. Fails if `value` is unset, or needs quoting in a
/// file type that has no known quoting rule.
fn write_quoted(output: &mut Output, state: &mut State, value: &Value) -> Result<(), TemplateError> {
    let reject = |message: String| Err(TemplateError::new(ErrorKind::InvalidOperation, message));
    if value.is_undefined() || value.is_none() {
        return reject("the value is not set".into());
    }
    limits::charge_for_text(state, value, 0)?;
    let text = value.to_string();
    let needs_no_quoting = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.,:/=@+".contains(c));
    let extension = if state.name().starts_with(INLINE_PREFIX) {
        ""
    } else {
        state.name().rsplit('.').next().unwrap_or_default()
    };
    let quoted = match extension {
        _ if value.is_safe() => text,
        "yaml" | "toml" | "json" | "env" => serde_json::to_string(value).unwrap_or_default(),
        _ if needs_no_quoting => text,
        "service" => format!(
            "\"{}\"",
            text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%").replace('$', "$$")
        ),
        _ => return reject(
            "the value has special characters that cannot be quoted for this file type; add `| safe` to write it unquoted"
                .into(),
        ),
    };
    Ok(output.write_str(&quoted)?)
}
