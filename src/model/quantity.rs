//! Kubernetes resource quantities, such as `100m` and `256Mi`.

/// Returns the value of a non-negative quantity in cores, bytes or items.
pub fn parse_quantity(text: &str) -> Option<f64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let find_unit = |units: &[&str]| {
        (0..).zip(units).find(|(_, unit)| **unit == &text[number.len()..]).map(|(index, _)| index)
    };
    let factor = match find_unit(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        Some(index) => 1000_f64.powi(index - 3),
        None => 1024_f64.powi(1 + find_unit(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])?),
    };
    let is_unsigned = number.starts_with(|c: char| c.is_ascii_digit() || c == '.');
    Some(number.parse::<f64>().ok().filter(|_| is_unsigned)? * factor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_and_binary_units_are_applied() {
        let values = ["2", "500m", "1.5k", "1e3", "32Mi"].map(parse_quantity);
        assert_eq!(values, [2.0, 0.5, 1500.0, 1000.0, 33_554_432.0].map(Some));
        assert_eq!(["", "-1", "1 GB", "1K", "inf"].map(parse_quantity), [None; 5]);
    }
}
