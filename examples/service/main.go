// Service is the skeleton of a production service. Start as many replicas as
// you like: they share the orders. Each serves a readiness probe at /ready,
// and on SIGTERM finishes what it has in hand and hands back the rest.
package main

import (
	"cmp"
	"context"
	"errors"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	_ "github.com/ferrymq/ferry/transport/all"
)

func main() {
	probes, err := net.Listen("tcp", cmp.Or(os.Getenv("PROBE_ADDRESS"), "127.0.0.1:8080"))
	if err != nil {
		log.Fatal(err)
	}
	log.Printf("probe at http://%s/ready", probes.Addr())
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	err = run(ctx, cmp.Or(os.Getenv("FERRY_URL"), "memory://"), probes)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// run serves until ctx ends, then drains.
func run(ctx context.Context, url string, probes net.Listener) (err error) {
	conn, err := transport.Config{URL: url, Name: "shipping"}.Open(ctx)
	if err != nil {
		return err
	}
	defer func() {
		// ctx has ended by now, so the drain gets a deadline of its own.
		drain, cancel := context.WithTimeout(context.WithoutCancel(ctx), 25*time.Second)
		defer cancel()
		err = errors.Join(err, conn.Close(drain))
	}()
	if err := startShipping(ctx, conn); err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.Handle("GET /ready", readiness(conn))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(probes); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func readiness(conn messaging.Connection) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := conn.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	}
}
