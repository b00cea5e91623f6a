//! How a payload becomes documents, and a document rows.

use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::prost::Message;
use prost_reflect::prost_types::FileDescriptorSet;
use prost_reflect::{DescriptorPool, MessageDescriptor};
use serde::{Deserialize, Serialize};

use super::Error;

/// In a path, each element of an array or member of an object.
pub const EACH: &str = "*";
/// The checkpoint keeps it with the rows that were sent by it.
const MAX_DESCRIPTOR_BYTES: usize = 48 << 10;

/// Checkpoints hold it as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decode {
    pub format: Format,
    pub compression: Compression,
    /// Empty, or a path that ends in [`EACH`].
    pub split: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    #[default]
    Json,
    Ndjson,
    Influx {
        tick_ns: i64,
    },
    SparkplugB,
    Protobuf(Schema),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema {
    message: String,
    /// The descriptors of its file and that file's imports, in base64.
    files: String,
    /// Where those are, until they have been read.
    #[serde(skip)]
    path: PathBuf,
}

impl Decode {
    pub fn is_text(&self) -> bool {
        self.compression == Compression::None
            && !matches!(self.format, Format::SparkplugB | Format::Protobuf(_))
    }

    pub fn makes_many_rows(&self) -> bool {
        self.format.has_lines() || !self.split.is_empty()
    }
}

impl Compression {
    pub fn name(self) -> &'static str {
        ["none", "gzip", "zstd"][self as usize]
    }
}

impl Format {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Ndjson => "ndjson",
            Self::Influx { .. } => "influx",
            Self::SparkplugB => "sparkplug_b",
            Self::Protobuf(_) => "protobuf",
        }
    }

    pub fn has_lines(&self) -> bool {
        matches!(self, Self::Ndjson | Self::Influx { .. })
    }

    /// The nanoseconds in one unit of the time at `path`, if the format fixes that.
    pub fn tick_ns_at(&self, path: &[String]) -> Option<i128> {
        match (
            self,
            Vec::from_iter(path.iter().map(String::as_str)).as_slice(),
        ) {
            (Self::Influx { .. }, ["timestamp"]) => Some(1),
            (Self::SparkplugB, ["timestamp"] | ["metrics", _, "timestamp"]) => Some(1_000_000),
            _ => None,
        }
    }
}

impl Schema {
    /// Its descriptors are in the file at `path`, until [`Self::load`] reads that.
    pub(super) fn unloaded(message: String, path: PathBuf) -> Self {
        Self {
            message,
            files: String::new(),
            path,
        }
    }

    pub fn descriptor(&self) -> Result<MessageDescriptor, String> {
        find_message(
            &BASE64_STANDARD.decode(&self.files).unwrap_or_default(),
            &self.message,
        )
    }

    /// Reads the descriptor file.
    pub(super) fn load(&mut self) -> Result<(), Error> {
        let path = std::mem::take(&mut self.path);
        let fail = |message: String| {
            Error::new(message)
                .for_key("decode.descriptor_file")
                .in_file(&path)
        };
        let bytes = std::fs::read(&path).map_err(|error| {
            fail(format!(
                "cannot read it: {error}. Check the path, and that spool's user may read it"
            ))
        })?;
        *self = Self::new(&self.message, &bytes).map_err(fail)?;
        Ok(())
    }

    /// Keeps what the message needs of `descriptor_set`.
    pub fn new(message: &str, descriptor_set: &[u8]) -> Result<Self, String> {
        let message = find_message(descriptor_set, message)?;
        let (mut needed, mut next) = (vec![message.parent_file()], 0);
        while let Some(file) = needed.get(next).cloned() {
            needed.extend(Vec::from_iter(
                file.dependencies()
                    .filter(|import| !needed.contains(import)),
            ));
            next += 1;
        }
        let mut file = Vec::from_iter(
            needed
                .iter()
                .rev()
                .map(|file| file.file_descriptor_proto().clone()),
        );
        file.iter_mut()
            .for_each(|file| file.source_code_info = None);
        let bytes = FileDescriptorSet { file }.encode_to_vec();
        if bytes.len() > MAX_DESCRIPTOR_BYTES {
            let most = MAX_DESCRIPTOR_BYTES >> 10;
            return Err(format!(
                "the message's file and its imports take over {most} KiB; give it a .proto file of its own"
            ));
        }
        Ok(Self {
            message: message.full_name().to_owned(),
            files: BASE64_STANDARD.encode(bytes),
            path: PathBuf::new(),
        })
    }
}

fn find_message(descriptor_set: &[u8], name: &str) -> Result<MessageDescriptor, String> {
    let pool = DescriptorPool::decode(descriptor_set).map_err(|error| {
        format!("not a descriptor set ({error}). Make one: protoc --include_imports --descriptor_set_out=FILE x.proto")
    })?;
    pool.get_message_by_name(name).ok_or_else(|| {
        let names = Vec::from_iter(
            pool.all_messages()
                .take(20)
                .map(|message| message.full_name().to_owned()),
        );
        format!(
            "it has no message {name:?}. Set decode.message to one of: {}",
            names.join(", ")
        )
    })
}
