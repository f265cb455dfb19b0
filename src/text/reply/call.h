/* Reads what follows the marker that opens a call, in any syntax. */
#ifndef HR_REPLY_CALL_H
#define HR_REPLY_CALL_H

#include "text/reply/dialect.h"
#include "text/reply/value.h"

/* Each call is written as HR_OUT_CALL, its name, HR_OUT_ARGUMENTS, a JSON object, HR_OUT_END.
 * The first three come together or not at all. */
enum { HR_OUT_CALL = 0xFA, HR_OUT_ARGUMENTS, HR_OUT_END };

/* True once the calls are whole and closed. `tools` gives the types that the syntax does not. */
bool hr_scan_calls(hr_scan *scan, hr_syntax syntax, const json_t *tools);

#endif
