//! Hashes of the parts of a Service that we do not keep, which show when those parts change.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// Of the annotations that we write.
    pub annotations: u32,
    /// Of the portable manifest. It and `version` are 0 unless webhooks report every Service.
    pub manifest: u32,
    pub version: u64,
}
