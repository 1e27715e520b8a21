//! S3 takes any text for a key. `object_store` takes a folder's marker, `data/`, for an empty file, and fails a whole listing
//! for one key that is no path. So each listing is mended before it sees it.

/// It stands for the empty name between two slashes, and is taken out of requests again.
const EMPTY: &str = "\u{e000}";

/// The same in a URL.
pub(super) const EMPTY_IN_URL: &str = "%EE%80%80";

/// It marks what a URL cannot name, so that a query fails only if it needs that object.
const UNREACHABLE: char = '\u{e001}';
pub(super) const UNREACHABLE_IN_URL: &str = "%EE%80%81";

/// Whether `key` has been mended.
pub(crate) fn has_odd_key(key: &str) -> bool {
    key.contains(EMPTY) || key.contains(UNREACHABLE)
}

/// `key` as messages show it.
pub(crate) fn real_key(key: &str) -> String {
    key.replace(EMPTY, "").replace(UNREACHABLE, "")
}

/// `key` is in XML's escapes, and may be a prefix that ends with a slash.
fn as_path(key: &str) -> String {
    let (key, end) = key.strip_suffix('/').map_or((key, ""), |key| (key, "/"));
    let part = |part: &str| match part {
        "" => EMPTY.to_owned(),
        "." | ".." => format!("{UNREACHABLE}{part}"),
        _ => {
            let mut pieces = part.split("&#");
            let mut mended = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let number = piece.split(';').next().unwrap_or_default();
                let code = (number.strip_prefix('x'))
                    .map_or(number.parse(), |hex| u32::from_str_radix(hex, 16));
                match code {
                    Ok(..0x20 | 0x7f) => mended.push(UNREACHABLE),
                    _ => mended.push_str("&#"),
                }
                mended.push_str(piece);
            }
            mended.replace(
                |next: char| next.is_ascii_control(),
                &UNREACHABLE.to_string(),
            )
        }
    };
    Vec::from_iter(key.split('/').map(part)).join("/") + end
}

/// `xml` with what `change` makes of the inside of each element `name`. It is dropped if that is nothing.
fn map_elements(xml: &str, name: &str, mut change: impl FnMut(&str) -> Option<String>) -> String {
    let (open, close) = (format!("<{name}>"), format!("</{name}>"));
    let (mut mapped, mut rest) = (String::with_capacity(xml.len()), xml);
    while let Some((before, after)) = rest.split_once(&open)
        && let Some((inside, after)) = after.split_once(&close)
    {
        mapped.push_str(before);
        mapped.extend(change(inside).map(|inside| format!("{open}{inside}{close}")));
        rest = after;
    }
    mapped + rest
}

/// The answer to `ListObjectsV2` without folders' markers, and with every key a path.
pub(super) fn mend_listing(xml: &str) -> String {
    let xml = map_elements(xml, "Contents", |object| {
        let is_marker = object.contains("/</Key>") || object.contains("_$folder$</Key>");
        (!is_marker).then(|| map_elements(object, "Key", |key| Some(as_path(key))))
    });
    map_elements(&xml, "CommonPrefixes", |folder| {
        Some(map_elements(folder, "Prefix", |key| Some(as_path(key))))
    })
}
