//! An object's UID. The API server makes UUIDs, which fit in 16 bytes and need no allocation.

use std::fmt;

use serde::{Serialize, Serializer};

use super::Name;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Uid {
    Uuid([u8; 16]),
    Other(Name),
}

impl From<&str> for Uid {
    fn from(text: &str) -> Self {
        let number = u128::from_str_radix(&text.replace('-', ""), 16).ok();
        let uuid = number.map(|number| Uid::Uuid(number.to_be_bytes()));
        uuid.filter(|uuid| uuid.to_string() == text).unwrap_or_else(|| Uid::Other(text.into()))
    }
}

impl Default for Uid {
    fn default() -> Self {
        Uid::Other(Name::default())
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Uid::Uuid(bytes) => {
                let hex = format!("{:032x}", u128::from_be_bytes(*bytes));
                write!(out, "{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
            }
            Uid::Other(text) => out.write_str(text),
        }
    }
}

impl Serialize for Uid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_as_it_was() {
        let usual = "00f4c1d2-9b7e-4a10-8c55-0123456789ab";
        assert!(matches!(Uid::from(usual), Uid::Uuid(_)));
        for text in [usual, &usual.to_uppercase(), &usual.replace('-', ""), "", "7", "+7", "é"] {
            assert_eq!(Uid::from(text).to_string(), text);
        }
    }
}
