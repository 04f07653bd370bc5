package main

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ferrymq/ferry/internal/brokertest"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport"
	"github.com/ferrymq/ferry/transport/memory"
)

const runMainEnv = "SERVICE_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(runMainEnv) != "" {
		main()
		return
	}
	m.Run()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// awaitReady returns once a replica serves its probe, which is after it subscribes.
func awaitReady(t *testing.T, probe string) {
	t.Helper()
	resp, err := (&http.Client{Timeout: time.Minute}).Get(probe)
	check(t, err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		t.Fatalf("the probe says %s", resp.Status)
	}
}

// startReplica starts the program and returns what stops it. Only memory, which
// no other process can reach, has it run in this one.
func startReplica(t *testing.T, url string) (stop func() error) {
	if strings.HasPrefix(url, "memory:") {
		probes, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		done := make(chan error, 1)
		go func() { done <- run(ctx, url, probes) }()
		awaitReady(t, "http://"+probes.Addr().String()+"/ready")
		return func() error {
			cancel()
			return <-done
		}
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), runMainEnv+"=1", "FERRY_URL="+url, "PROBE_ADDRESS=127.0.0.1:0")
	stderr, err := cmd.StderrPipe()
	check(t, err)
	check(t, cmd.Start())
	line, err := bufio.NewReader(stderr).ReadString('\n')
	check(t, err)
	_, probe, _ := strings.Cut(strings.TrimSpace(line), "probe at ")
	awaitReady(t, probe)
	return func() error {
		check(t, cmd.Process.Signal(syscall.SIGTERM))
		return cmd.Wait()
	}
}

func TestStoppingAReplicaUnderLoadLosesAndRepeatsNothing(t *testing.T) {
	brokertest.Each(t, func(t *testing.T, url string) {
		const orders = 200
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		conn := brokertest.Open(t, transport.Config{URL: url})
		consumer, err := conn.Consumer(ctx, messaging.ConsumerConfig{})
		check(t, err)
		shipped := make(chan string, 2*orders)
		_, err = consumer.Subscribe(ctx, messaging.SubscriptionConfig{Topic: "shipments/created"},
			messaging.Handle(func(_ context.Context, s shipment, _ *messaging.Delivery) error {
				shipped <- s.OrderID
				return nil
			}))
		check(t, err)
		shop, err := conn.Publisher(ctx, messaging.PublisherConfig{})
		check(t, err)

		stopFirst, stopSecond := startReplica(t, url), startReplica(t, url)
		stopped := make(chan error, 1)
		for i := range orders {
			if i == orders/2 {
				go func() { stopped <- stopFirst() }()
			}
			check(t, messaging.Publish(ctx, shop, messaging.Message{Topic: "orders/placed"}, order{ID: fmt.Sprint(i), Address: "quay"}))
		}
		check(t, <-stopped)
		for seen := map[string]bool{}; len(seen) < orders; {
			select {
			case id := <-shipped:
				if seen[id] {
					t.Errorf("order %s was shipped twice", id)
				}
				seen[id] = true
			case <-ctx.Done():
				t.Fatalf("%d of %d orders were shipped", len(seen), orders)
			}
		}
		check(t, stopSecond())
	})
}

func TestNotReadyDuringAnOutage(t *testing.T) {
	conn, broker := memory.Open(t)
	broker.Down()
	probe := httptest.NewRecorder()
	readiness(conn).ServeHTTP(probe, nil)
	if probe.Code != http.StatusServiceUnavailable {
		t.Errorf("the probe says %d %s", probe.Code, probe.Body)
	}
}
