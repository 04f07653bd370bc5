// Package conformance checks that a transport keeps Ferry's contract.
package conformance
