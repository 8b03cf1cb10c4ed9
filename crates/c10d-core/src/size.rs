//! Sizes as people type them.

/// Bytes, with an optional K, M or G for powers of 1,024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_uppercase();
    let unit_start = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let shift = match unit.trim() {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        _ => None,
    };
    let size =
        shift.zip(number.parse::<f64>().ok()).map(|(shift, number)| number * f64::from(1 << shift));
    size.filter(|&size| size <= (1u64 << 40) as f64)
        .map(|size| size as usize)
        .ok_or_else(|| "expected a size such as 8, 64K, 1.5M or 1G, up to 1024G".into())
}

/// The shortest text that [`parse_size`] turns into exactly these bytes.
pub fn format_size(bytes: usize) -> String {
    let fits = |&(shift, _): &(u32, &str)| bytes > 0 && bytes.trailing_zeros() >= shift;
    let (shift, unit) = [(30, "G"), (20, "M"), (10, "K")].into_iter().find(fits).unwrap_or((0, ""));
    format!("{}{unit}", bytes >> shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_with_their_units_and_malformed_ones_are_refused() {
        let cases =
            [("8", 8), ("64K", 65_536), (" 64 kib", 65_536), ("1.5M", 3 << 19), ("2GB", 2 << 30)];
        for (text, size) in cases {
            assert_eq!(parse_size(text), Ok(size));
            assert_eq!(parse_size(&format_size(size)), Ok(size));
        }
        for wrong in ["", "K", "-1", "8X", "1,024", "99999G"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
