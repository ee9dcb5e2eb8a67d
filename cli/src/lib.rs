//! The udapl command.
