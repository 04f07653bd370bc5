package server

import (
	"bytes"
	"cmp"
	"encoding/json"
	"net/http"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/realm/internal/sio"
)

// An object is a JSON object to send.
type object = map[string]any

// encode marshals one of the server's own values, which cannot fail.
func encode(v any) []byte {
	var b bytes.Buffer
	e := json.NewEncoder(&b)
	e.SetEscapeHTML(false)
	_ = e.Encode(v)
	return bytes.TrimSuffix(b.Bytes(), []byte("\n"))
}

func failure(err error) object {
	return object{"ok": false, "code": statusOf(err), "message": err.Error()}
}

// An isoTime is written as JavaScript writes a Date.
type isoTime time.Time

func (t isoTime) MarshalText() ([]byte, error) {
	return time.Time(t).UTC().AppendFormat(nil, "2006-01-02T15:04:05.000Z"), nil
}

func (s *Server) newRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc(sio.Path+"{$}", s.serveEngineIO)
	mux.HandleFunc(strings.TrimSuffix(sio.Path, "/"), s.serveEngineIO)
	mux.HandleFunc("GET /health", s.serveHealth)
	mux.HandleFunc("GET /healthz", s.serveHealth)
	if s.cfg.DisableAPI {
		return mux
	}
	scrape := s.forAdmins(promhttp.HandlerFor(s.metrics.registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /metrics", scrape)
	mux.Handle("GET /api/metrics", scrape)
	mux.Handle("GET /api/stats", s.query(func(*http.Request) (object, error) { return s.stats(), nil }))
	mux.Handle("GET /api/realms/{realm}/dlq", s.query(func(r *http.Request) (object, error) {
		limit, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("limit"), "0"))
		if err != nil {
			return nil, errBadLimit
		}
		return s.deadLetters(r.PathValue("realm"), limit)
	}))
	return mux
}

func writeJSON(w http.ResponseWriter, status int, body object) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has gone
}

// forAdmins asks for an admin token when authentication is on.
func (s *Server) forAdmins(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if p := s.auth.policy.Load(); p.enabled {
			scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
			if v, ok := p.identify(strings.TrimSpace(token)); !ok || !v.isAdmin() || !strings.EqualFold(scheme, "Bearer") {
				s.refused(reasonCredentials)
				w.Header().Set("WWW-Authenticate", "Bearer")
				writeJSON(w, http.StatusUnauthorized, failure(refuse(http.StatusUnauthorized, "Send an admin token as Authorization: Bearer TOKEN")))
				return
			}
		}
		next.ServeHTTP(w, r)
	})
}

func (s *Server) query(answer func(*http.Request) (object, error)) http.Handler {
	return s.forAdmins(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body object
		var err error
		if !s.use(func() { body, err = answer(r) }) {
			err = refuse(http.StatusServiceUnavailable, "%v", errShuttingDown)
		}
		if err != nil {
			writeJSON(w, statusOf(err), failure(err))
			return
		}
		writeJSON(w, http.StatusOK, body)
	}))
}

func (s *Server) serveHealth(w http.ResponseWriter, _ *http.Request) {
	code, status := http.StatusOK, "ok"
	if s.isDraining() {
		code, status = http.StatusServiceUnavailable, "draining"
	}
	for _, r := range s.openRealms() {
		if code == http.StatusOK && r.blocked.Load() {
			status = "blocked" // still 200: consumers must get in to free the disk
		}
	}
	writeJSON(w, code, object{"status": status, "version": version, "uptime_seconds": int(time.Since(s.started).Seconds())})
}

// version is that of Ferry's module in this program.
var version = func() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, module := range append(info.Deps, &info.Main) {
			if module.Path == "github.com/ferrymq/ferry" && module.Version != "" {
				return module.Version
			}
		}
	}
	return "(devel)"
}()

func (s *Server) stats() object {
	realms := object{}
	for _, r := range s.openRealms() {
		queued := r.broker.Stats()
		offline, feeds := r.registry.count()
		producers, consumers := len(r.broker.Names(messaging.RoleProducer)), len(r.broker.Names(messaging.RoleConsumer))
		realms[r.name] = object{
			"producers":     object{"total": producers, "online": producers},
			"consumers":     object{"total": consumers + offline, "online": consumers},
			"subscriptions": feeds + queued.Subscriptions,
			"queues":        queued.Queues,
			"messages":      object{"ready": queued.Ready, "unacked": queued.Unsettled, "retrying": queued.Waiting, "dead": queued.DeadLetters},
		}
	}
	return object{"realms": realms, "connections_current": s.connectionCount()}
}
