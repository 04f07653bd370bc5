// Package rabbittest runs throwaway RabbitMQ nodes for tests and benchmarks.
//
// It uses the rabbitmq-server on PATH. A node listens on loopback only, on
// free ports, keeps its files in a temporary directory, and has the user guest
// with the password guest. Its processes and files go when it is closed or
// when this process ends, however that happens. The package starts no
// goroutine, so it needs no TestMain and does not disturb a leak check.
//
// A node takes seconds to start and a vhost milliseconds, so most tests want
//
//	url := rabbittest.Shared(t).Vhost(t).URL()
//
// [New] and [NewCluster] work without a test.
package rabbittest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
)

// RequireEnv names the environment variable that, when not empty, makes a
// missing RabbitMQ fail the tests that would be skipped.
const RequireEnv = "FERRY_REQUIRE_RABBITMQ"

// Options describes a node, or each node of a cluster. The zero value is a
// stock broker with no plugins.
type Options struct {
	// Config holds more lines for rabbitmq.conf, such as "channel_max = 8".
	Config []string
	// Advanced is the text of advanced.config, if any.
	Advanced string
	// Plugins names the plugins to enable.
	Plugins []string
	// TLS adds a TLS listener, which verifies a client's certificate if it
	// shows one. The EXTERNAL mechanism logs in as the certificate's common name.
	TLS bool
	// RequireClientCert makes the TLS listener refuse a client that shows none.
	RequireClientCert bool
}

// Require skips the test if RabbitMQ is not installed, or fails it if
// [RequireEnv] is set. Start, StartCluster and Shared call it.
func Require(tb testing.TB) {
	tb.Helper()
	_, err := findInstall()
	switch {
	case err == nil:
	case errors.Is(err, ErrNotInstalled) && os.Getenv(RequireEnv) == "":
		announceSkips()
		tb.Skipf("left out: %v", err)
	default:
		tb.Fatal(err)
	}
}

// announceSkips writes to the terminal, since go test hides the output of a
// package that passes.
var announceSkips = sync.OnceFunc(func() {
	terminal, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0)
	if err != nil {
		return
	}
	_, _ = fmt.Fprintf(terminal, "%s: left out the tests that need RabbitMQ; `make test` installs it and runs them\n",
		filepath.Base(os.Args[0]))
	_ = terminal.Close()
})

var shared = sync.OnceValues(func() (*Node, error) { return New(Options{}) })

// Shared returns the one node that a test binary's tests have in common,
// starting it on first use. Do not stop it, close it or raise an alarm on it.
func Shared(tb testing.TB) *Node {
	tb.Helper()
	Require(tb)
	n, err := shared()
	if err != nil {
		tb.Fatal(err)
	}
	return n
}

// Start is [New] for a test, whose end closes the node.
func Start(tb testing.TB, opts Options) *Node {
	tb.Helper()
	return StartCluster(tb, 1, opts).Nodes[0]
}

// StartCluster is [NewCluster] for a test, whose end closes the cluster.
func StartCluster(tb testing.TB, size int, opts Options) *Cluster {
	tb.Helper()
	Require(tb)
	c, err := NewCluster(size, opts)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if tb.Failed() {
			for _, n := range c.Nodes {
				tb.Logf("the log of %s ends:\n%s", n.Name(), n.logTail())
			}
		}
		if err := c.Close(); err != nil {
			tb.Error(err)
		}
	})
	return c
}
