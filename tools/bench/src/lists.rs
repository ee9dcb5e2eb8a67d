pub const LIST_LEN: usize = 16;
