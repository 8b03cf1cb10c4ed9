//! Reading variables as people type them.

use std::env::{self, VarError};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use c10d_core::{Error, Result};

/// Reads a variable without the blanks around it; an empty one is unset.
///
/// If `parse` gives `None`, the error says that the variable `accepts` something else.
pub fn variable<T>(
    name: &str,
    accepts: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    match env::var(name) {
        Ok(value) if value.trim().is_empty() => Ok(None),
        Ok(value) => parse(value.trim())
            .map(Some)
            .ok_or_else(|| Error::config(format!("{name} is {value:?}, but must be {accepts}"))),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => {
            Err(Error::config(format!("{name} is not valid UTF-8, but must be {accepts}")))
        }
    }
}

pub fn text(name: &str) -> Result<Option<String>> {
    variable(name, "text", |value| Some(value.to_owned()))
}

/// Reads a variable that holds a path, which need not be UTF-8.
pub fn path(name: &str) -> Option<PathBuf> {
    match text(name) {
        Ok(path) => path.map(PathBuf::from),
        Err(_) => env::var_os(name).map(PathBuf::from),
    }
}

pub fn number<T: FromStr>(name: &str, accepts: &str) -> Result<Option<T>> {
    variable(name, accepts, |value| value.parse().ok())
}

pub fn flag(name: &str) -> Result<Option<bool>> {
    variable(name, "1, true, on, yes, 0, false, off or no", |value| {
        match &*value.to_ascii_lowercase() {
            "1" | "true" | "on" | "yes" => Some(true),
            "0" | "false" | "off" | "no" => Some(false),
            _ => None,
        }
    })
}

/// What [`parse_time`] accepts.
pub const TIMES: &str = "a time above zero, such as 90, 500ms, 10m or inf";

/// Seconds, or a time with units.
pub fn parse_time(text: &str) -> Option<Duration> {
    let time = match text.trim().parse::<f64>() {
        Ok(f64::INFINITY) => Some(Duration::MAX),
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok(),
    };
    time.filter(|time| !time.is_zero())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_parse_with_or_without_units_and_must_be_positive() {
        let cases =
            [("90", 90_000), ("0.5", 500), ("500ms", 500), ("10M", 600_000), ("1h 30m", 5_400_000)];
        for (text, millis) in cases {
            assert_eq!(parse_time(text), Some(Duration::from_millis(millis)), "{text}");
        }
        assert_eq!(parse_time("inf"), Some(Duration::MAX));
        for wrong in ["0", "0s", "-1", "nan", "soon", "1e30"] {
            assert_eq!(parse_time(wrong), None, "{wrong}");
        }
    }
}
