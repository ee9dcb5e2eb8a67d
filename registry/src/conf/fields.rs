//! The fields of one line: blanks, quotes and comments.

use std::borrow::Cow;

use super::LineError;

/// Splits a line into its fields. A comment or an empty line has none.
pub(super) fn split(line: &str) -> Result<Vec<String>, LineError> {
    let mut fields = Vec::new();
    let mut rest = line.trim_start_matches(is_blank);
    while !rest.is_empty() && !rest.starts_with('#') {
        let (field, after) = match rest.strip_prefix('"') {
            Some(inside) => take_quoted(inside)?,
            None => take_bare(rest)?,
        };
        if let Some(character) = field.chars().find(|&character| is_garbage(character)) {
            return Err(LineError::NotText(character));
        }
        fields.push(field);
        rest = after.trim_start_matches(is_blank);
    }
    Ok(fields)
}

/// The first word of a line that [`split`] may have refused.
pub(super) fn first_word(line: &str) -> &str {
    line.split(is_blank).find(|word| !word.is_empty()).unwrap_or_default().trim_matches('"')
}

/// Writes a field so that [`split`] reads it back.
pub(super) fn quote(field: &str) -> String {
    format!("\"{}\"", field.replace('\\', "\\\\").replace('"', "\\\""))
}

/// Like [`quote`], but leaves a plain word as it is.
pub(super) fn quote_if_needed(field: &str) -> Cow<'_, str> {
    let plain = !field.is_empty() && field.chars().all(|c| c.is_ascii_graphic() && !matches!(c, '"' | '#' | '\''));
    if plain { field.into() } else { quote(field).into() }
}

fn take_quoted(inside: &str) -> Result<(String, &str), LineError> {
    let mut field = String::new();
    let mut characters = inside.chars();
    loop {
        match characters.next().ok_or(LineError::UnclosedQuote)? {
            '"' => return Ok((field, characters.as_str())),
            '\\' => field.push(characters.next().ok_or(LineError::UnclosedQuote)?),
            character => field.push(character),
        }
    }
}

fn take_bare(rest: &str) -> Result<(String, &str), LineError> {
    // Taken as part of a word, these would turn an empty parameter into a device's name.
    if let Some(quote @ ('\'' | '‘' | '’' | '“' | '”' | '„')) = rest.chars().next() {
        return Err(LineError::WrongQuote(quote));
    }
    let (field, after) = rest.split_at(rest.find(is_blank).unwrap_or(rest.len()));
    Ok((field.to_owned(), after))
}

/// Joining files leaves byte-order marks inside, and pasting from a page leaves zero-width spaces.
fn is_blank(character: char) -> bool {
    character.is_whitespace() || matches!(character, '\u{feff}' | '\u{200b}')
}

fn is_garbage(character: char) -> bool {
    character == char::REPLACEMENT_CHARACTER || character.is_control() && character != '\t'
}
