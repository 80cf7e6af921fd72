//! The limits on the time and memory of a custom role's templates and expressions.

use minijinja::{
    Environment, Error, ErrorKind, State, Value, filters,
    value::{Rest, ValueKind, ValueOrKwargs},
};

use crate::inventory::MAX_NODES;

/// The budget for one render. minijinja charges one unit for each instruction and each [`BYTES_PER_FUEL`].
pub const MAX_FUEL: u64 = 5_000_000;
const BYTES_PER_FUEL: usize = 64;
/// The limit on an `each` list, which may have one item for each node.
pub const MAX_LIST_ITEMS: usize = MAX_NODES;
const MAX_VALUE_DEPTH: usize = 100;

pub fn apply_limits(environment: &mut Environment) {
    environment.set_fuel(Some(MAX_FUEL));
    // minijinja charges for the output of these filters only after it has allocated all of it.
    for (name, filter) in [
        ("join", Value::from_function(filters::join)),
        ("pprint", Value::from_function(filters::pprint)),
        ("string", Value::from_function(filters::string)),
        ("tojson", Value::from_function(filters::tojson)),
    ] {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            arguments.iter().try_for_each(|argument| charge_for_text(state, argument, 0))?;
            filter.call(state, &arguments)
        });
    }
}

/// Charges fuel for converting `value` to text. A list that holds one value many times is cheap to build,
/// but its text can be of any size.
pub fn charge_for_text(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_VALUE_DEPTH {
        let message = format!("the value exceeds the limit of {MAX_VALUE_DEPTH} nesting levels");
        return Err(Error::new(ErrorKind::InvalidOperation, message));
    }
    state.consume_fuel(1 + (value.as_str().map_or(0, str::len) / BYTES_PER_FUEL) as u64)?;
    let Some(object) = value.as_object() else { return Ok(()) };
    let charge = |child: Value| charge_for_text(state, &child, depth + 1);
    match value.kind() {
        ValueKind::Map => {
            object.try_iter_pairs().into_iter().flatten().flat_map(<[Value; 2]>::from).try_for_each(charge)
        }
        _ => object.try_iter().into_iter().flatten().try_for_each(charge),
    }
}

/// An error inside an `include` or a block is the source of the error that the render returns.
pub fn is_out_of_fuel(error: &Error) -> bool {
    std::iter::successors(Some(error), |error| std::error::Error::source(*error)?.downcast_ref())
        .any(|error| error.kind() == ErrorKind::OutOfFuel)
}
