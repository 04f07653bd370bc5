// Command ferry publishes, consumes and administers messages on any Ferry
// transport, and runs the realm server. See "ferry help".
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/ferrymq/ferry/internal/cli"
	_ "github.com/ferrymq/ferry/transport/all"
)

// echoWithin is how soon a second signal is the first one again: timeout(1)
// signals both the command and its process group.
const echoWithin = 250 * time.Millisecond

func main() {
	// A closed pipe must be a write error, so that messages can be handed back.
	signal.Ignore(syscall.SIGPIPE)

	signals := make(chan os.Signal, 2)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	ctx, drain := context.WithCancel(context.Background())
	go func() {
		awaitSecondSignal(signals, drain)
		os.Exit(cli.ExitInterrupted)
	}()
	os.Exit(cli.Run(ctx, os.Args[1:], cli.ProcessEnv()))
}

// awaitSecondSignal calls drain at the first signal, and ignores its echoes.
func awaitSecondSignal(signals <-chan os.Signal, drain func()) {
	<-signals
	first := time.Now()
	drain()
	for <-signals; time.Since(first) < echoWithin; {
		<-signals
	}
}
