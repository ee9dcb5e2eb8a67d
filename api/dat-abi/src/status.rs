//! Return codes: a class bit, a type and a subtype in one word.

use std::ffi::CStr;

use crate::*;

/// The code of a failed call.
pub const fn dat_error(kind: DAT_RETURN_TYPE, subtype: DAT_RETURN_SUBTYPE) -> DAT_RETURN {
    DAT_CLASS_ERROR | kind | subtype
}

/// The type in a return code.
pub const fn dat_get_type(code: DAT_RETURN) -> DAT_RETURN_TYPE {
    code & DAT_TYPE_MASK
}

/// The subtype in a return code.
pub const fn dat_get_subtype(code: DAT_RETURN) -> DAT_RETURN_SUBTYPE {
    code & DAT_SUBTYPE_MASK
}

/// The name of `value` in one of the lists of [`names`].
pub fn name_of(list: &[(u32, &'static CStr)], value: u32) -> Option<&'static CStr> {
    list.iter().find(|(known, _)| *known == value).map(|(_, name)| *name)
}

/// The names of a code's type and subtype, each `None` if the standard has no such value. No subtype reads `""`.
pub fn return_names(code: DAT_RETURN) -> (Option<&'static CStr>, Option<&'static CStr>) {
    let subtype = match dat_get_subtype(code) {
        DAT_NO_SUBTYPE => Some(c""),
        subtype => name_of(names::DAT_RETURN_SUBTYPE, subtype),
    };
    (name_of(names::DAT_RETURN_TYPE, dat_get_type(code)), subtype)
}
