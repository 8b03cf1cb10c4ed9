//! What every build offers, whatever its features.

mod features;
mod released;
