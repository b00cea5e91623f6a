//! Segment files: their names and their header.

use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use crate::FORMAT_VERSION;
use crate::disk::Disk;
use crate::error::{Doing, Result};
use crate::marker::Markers;
use crate::record::Offset;

const MAGIC: &[u8; 8] = b"SPOOLSEG";
pub(crate) const HEADER_BYTES: u64 = 16;

/// One file of a log. Its name says all this but its length, so finding an offset opens no file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    /// Counts up from 0.
    pub number: u64,
    /// Where the log ended when this segment was begun.
    pub first_offset: Offset,
    /// The file's length, written or not.
    pub bytes: u64,
}

/// A byte of a segment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place {
    pub segment: u64,
    pub position: u64,
}

impl Segment {
    /// The file's name.
    pub fn name(&self) -> String {
        format!("{:012}-{:020}.seg", self.number, self.first_offset.0)
    }

    pub(crate) fn path(&self, dir: &Path) -> PathBuf {
        dir.join(self.name())
    }

    /// A segment that was cut before it began holds nothing of the log.
    pub(crate) fn is_in_log(&self, markers: &Markers) -> bool {
        markers.0.is_empty()
            || markers
                .cut(&self.name())
                .is_none_or(|cut| cut >= self.first_offset)
    }

    pub(crate) fn place(&self, position: u64) -> Place {
        Place {
            segment: self.number,
            position,
        }
    }

    /// The segments in `dir`, oldest first. Any other file is not ours, and is left alone.
    pub fn list(disk: &dyn Disk, dir: &Path) -> Result<Vec<Self>> {
        Ok(Self::among(&disk.list(dir).doing("list", dir)?))
    }

    pub(crate) fn among(files: &[(String, u64)]) -> Vec<Self> {
        let parse = |&(ref name, bytes): &(String, u64)| {
            let (number, first_offset) = name.strip_suffix(".seg")?.split_once('-')?;
            let segment = Self {
                number: number.parse().ok()?,
                first_offset: Offset(first_offset.parse().ok()?),
                bytes,
            };
            let is_padded = number.len() == 12 && first_offset.len() == 20;
            (is_padded && !name.contains('+')).then_some(segment)
        };
        let mut segments: Vec<_> = files.iter().filter_map(parse).collect();
        segments.sort_unstable();
        segments
    }
}

pub(crate) fn write_header(out: &mut Vec<u8>) {
    let start = out.len();
    out.put_slice(MAGIC);
    out.put_u32_le(FORMAT_VERSION);
    out.put_u32_le(crc32fast::hash(&out[start..]));
}

/// The version that a whole header states.
pub(crate) fn parse_header(bytes: &[u8]) -> Option<u32> {
    let header = bytes.get(..HEADER_BYTES as usize)?;
    let mut input = header.strip_prefix(MAGIC)?;
    let version = input.get_u32_le();
    (input.get_u32_le() == crc32fast::hash(&header[..12])).then_some(version)
}
