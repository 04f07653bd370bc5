package cli

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// The exit codes, which exitCodeHelp explains.
const (
	ExitOK           = 0
	ExitFailure      = 1
	ExitUsage        = 2
	ExitUnavailable  = 3
	ExitUnauthorized = 4
	ExitNotFound     = 5
	ExitUnconfirmed  = 6
	ExitRemote       = 7
	ExitInterrupted  = 130
	ExitClosedPipe   = 141
)

const exitCodeHelp = `Exit codes:
  0    done
  1    failed for a reason not below
  2    bad command line, URL, configuration or input
  3    the broker cannot be reached, or takes no messages
  4    credentials refused, or a right is missing
  5    no such queue, route, dead letter or request
  6    no answer came, so it may or may not have been done
  7    the handler of a call failed
  130  interrupted before the work was done
  141  standard output was closed`

// errReported is a failure that needs no further message.
var errReported = errors.New("reported")

// A codedError is an error whose exit code is not left to its cause.
type codedError struct {
	error
	code int
}

func (e *codedError) Unwrap() error { return e.error }

func withCode(code int, err error) error { return &codedError{err, code} }

// A usageError is a mistake in the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error {
	return withCode(ExitUsage, usageError{fmt.Errorf(format, args...)})
}

func exitCode(err error) int {
	if coded, ok := errors.AsType[*codedError](err); ok {
		return coded.code
	}
	if _, ok := errors.AsType[*messaging.RemoteError](err); ok {
		return ExitRemote
	}
	switch {
	case errors.Is(err, context.Canceled):
		return ExitInterrupted
	case errors.Is(err, messaging.ErrUnconfirmed):
		return ExitUnconfirmed
	case errors.Is(err, messaging.ErrUnauthorized):
		return ExitUnauthorized
	case errors.Is(err, messaging.ErrNoRoute), errors.Is(err, messaging.ErrNotFound):
		return ExitNotFound
	case errors.Is(err, messaging.ErrInvalid), errors.Is(err, messaging.ErrUnsupported):
		return ExitUsage
	case errors.Is(err, driver.ErrLinkDown), errors.Is(err, messaging.ErrBlocked):
		return ExitUnavailable
	case errors.Is(err, context.DeadlineExceeded):
		return ExitUnconfirmed
	}
	return ExitFailure
}

// outputError is the failure of a write to standard output.
func outputError(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EPIPE):
		return withCode(ExitClosedPipe, errReported)
	}
	return withCode(ExitFailure, fmt.Errorf("cannot write the output: %w", err))
}

// An explainedError is a failure with further lines to print below it.
type explainedError struct {
	error
	lines []string
}

func (e *explainedError) Unwrap() error { return e.error }

func explain(err error, lines ...string) error {
	if earlier, ok := errors.AsType[*explainedError](err); ok {
		lines = append(earlier.lines, lines...)
	}
	return &explainedError{err, lines}
}

// fail reports the error that ended cmd and returns its exit code.
func (a *app) fail(cmd *cobra.Command, err error) int {
	code := exitCode(err)
	if errors.Is(err, errReported) {
		return code
	}
	a.say(describe(err))
	if explained, ok := errors.AsType[*explainedError](err); ok {
		for _, line := range explained.lines {
			a.say(line)
		}
	}
	if _, ok := errors.AsType[usageError](err); ok {
		a.say(fmt.Sprintf("see \"%s --help\"", cmd.CommandPath()))
	}
	return code
}

// plainWords puts the library's errors in the terms of a shell's user.
var plainWords = strings.NewReplacer(
	"messaging: ", "", "transport: ", "",
	context.DeadlineExceeded.Error(), "timed out", context.Canceled.Error(), "interrupted",
	"\n", "; ", // errors.Join
)

// The drivers' errors hold no secret, but a URL that is typed in the wrong
// place comes back as a bad argument, or in quotes as a name.
const (
	urlScheme = `(?i:amqps?|realms?):/+`
	urlRest   = `(?:[^"]*@)?([^\s"?]*)(?:\?[^\s"]*)?` // it captures the host and path
)

var (
	anyURL    = regexp.MustCompile(`(` + urlScheme + `)` + urlRest)
	quotedURL = regexp.MustCompile(`("` + urlScheme + `)` + urlRest)
)

func describe(err error) string {
	if remote, ok := errors.AsType[*messaging.RemoteError](err); ok {
		return fmt.Sprintf("the handler failed with code %q: %s", remote.Code, remote.Message)
	}
	urls := quotedURL
	if _, ok := errors.AsType[usageError](err); ok {
		urls = anyURL
	}
	return urls.ReplaceAllString(plainWords.Replace(err.Error()), "$1$2")
}
