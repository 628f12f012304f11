//! The names of Linux's signals.

/// Linux's signals from 1 on. They are numbered alike on x86-64 and arm64.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
/// The real-time signals, as glibc and Docker number them.
const REAL_TIME: [i32; 2] = [34, 64];

/// Reads `9`, `KILL`, `sigkill` or `SIGRTMIN+3`.
pub fn parse(text: &str) -> Result<i32, String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = ["RTMIN", "RTMAX"].iter().zip(REAL_TIME).find_map(|(prefix, base)| match name
        .strip_prefix(prefix)?
    {
        "" => Some(base),
        offset => offset.parse::<i8>().ok().map(|offset| base + i32::from(offset)),
    });
    let named =
        (1..).zip(NAMES.split(' ')).find(|(_, known)| *known == name).map(|(number, _)| number);
    let number = named.or(real_time).or(text.parse().ok());
    number
        .filter(|number| (1..=REAL_TIME[1]).contains(number))
        .ok_or_else(|| format!("{text:?} is not a signal"))
}
