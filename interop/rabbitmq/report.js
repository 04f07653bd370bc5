// How a peer talks to the Go test: a line of JSON on standard output for each
// report, until standard input ends.

export const report = (value) => console.log(JSON.stringify(value))

export const untilDismissed = () => new Promise((resolve) => process.stdin.on('end', resolve).resume())
