// Package brokertest gives a test a broker of its own on each transport.
package brokertest

import (
	"context"
	"crypto/rand"
	"testing"

	"go.uber.org/zap"

	"github.com/ferrymq/ferry/internal/rabbittest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all" // the URLs' drivers
	"github.com/ferrymq/ferry/transport/realm/server"
)

// Each runs test as a subtest on an empty broker of each kind.
func Each(t *testing.T, test func(t *testing.T, url string)) {
	t.Run("memory", func(t *testing.T) { test(t, Memory(t)) })
	t.Run("realm", func(t *testing.T) { test(t, Realm(t)) })
	t.Run("rabbitmq", func(t *testing.T) { test(t, RabbitMQ(t)) })
}

// Memory returns the URL of an empty broker in this process.
func Memory(testing.TB) string { return "memory://" + rand.Text() }

// RabbitMQ returns the URL of an empty vhost on a real node.
func RabbitMQ(tb testing.TB) string { return rabbittest.Shared(tb).Vhost(tb).URL() }

// Realm starts a realm server with storage on, and returns its URL.
func Realm(tb testing.TB) string {
	tb.Helper()
	cfg := server.Config{DataDir: tb.TempDir(), Logger: zap.NewNop()}
	listener, err := cfg.Listen("127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	srv, err := server.New(cfg)
	if err != nil {
		tb.Fatal(err)
	}
	served := make(chan struct{})
	go func() {
		defer close(served)
		_ = srv.Serve(listener) // a failure shows in the test's own calls
	}()
	tb.Cleanup(func() {
		if err := srv.Shutdown(context.Background()); err != nil {
			tb.Error(err)
		}
		<-served
	})
	return "realm://" + listener.Addr().String()
}

// Open connects, and closes the connection when the test ends.
func Open(tb testing.TB, cfg transport.Config) messaging.Connection {
	tb.Helper()
	if cfg.Logger == nil {
		cfg.Logger = zap.NewNop()
	}
	conn, err := cfg.Open(tb.Context())
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := conn.Close(context.Background()); err != nil {
			tb.Error(err)
		}
	})
	return conn
}
