package server

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

// A gate keeps out the requests that a web page makes without its user's say.
type gate struct {
	origins, hosts map[string]bool
}

func newGate(c Config) (gate, error) {
	g := gate{origins: make(map[string]bool), hosts: make(map[string]bool)}
	for _, origin := range c.AllowedOrigins {
		key := strings.TrimSpace(origin)
		if key != "*" {
			key, _ = parseOrigin(key)
		}
		if key == "" {
			return gate{}, fmt.Errorf(`allowed_origins: %q is not an origin; write it as "https://app.example.com", with no path or wildcard, or "*" for any`, origin)
		}
		g.origins[key] = true
	}
	for _, host := range c.AllowedHosts {
		key := hostName(strings.TrimSpace(host))
		if key == "" || strings.ContainsAny(host, "/*") {
			return gate{}, fmt.Errorf(`allowed_hosts: %q is not a host name; write it as "mq.example.com"`, host)
		}
		g.hosts[key] = true
	}
	return g, nil
}

// parseOrigin returns an origin and its host as browsers spell them, or "".
func parseOrigin(s string) (origin, host string) {
	u, err := url.Parse(strings.ToLower(s))
	if err != nil || u.Scheme == "" || u.Host == "" || strings.Contains(u.Host, "*") || u.User != nil || u.Path != "" && u.Path != "/" || u.RawQuery != "" {
		return "", ""
	}
	host = strings.TrimSuffix(u.Host, map[string]string{"http": ":80", "https": ":443"}[u.Scheme])
	return u.Scheme + "://" + host, host
}

func hostName(hostPort string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: hostPort}).Hostname()), ".")
}

// allowsOrigin reports whether the page that made r, if one did, may.
func (g gate) allowsOrigin(r *http.Request) bool {
	header := r.Header.Get("Origin")
	if header == "" || g.origins["*"] {
		return true
	}
	origin, host := parseOrigin(header)
	scheme, _, _ := strings.Cut(origin, ":")
	_, own := parseOrigin(scheme + "://" + r.Host)
	return origin != "" && (g.origins[origin] || host == own && (r.TLS == nil || scheme == "https"))
}

// mayBeRebound reports whether r reached a loopback address under a DNS name
// that a stranger could control. A page from that name counts as the server's
// own to a browser, so its origin proves nothing.
func (g gate) mayBeRebound(r *http.Request) bool {
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if !ok || !local.IP.IsLoopback() || r.TLS != nil { // with TLS, the certificate vouches for the name
		return false
	}
	host := hostName(r.Host)
	_, err := netip.ParseAddr(host)
	return err != nil && host != "localhost" && !strings.HasSuffix(host, ".localhost") && !g.hosts[host]
}

// screen answers r itself, and reports false, if it must go no further.
func (s *Server) screen(w http.ResponseWriter, r *http.Request) bool {
	var refusal string
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	if err := s.cfg.checkAddress(local); err != nil {
		refusal = ErrExposed.Error() + "; set auth.enabled or allow_unauthenticated"
	} else if s.gate.mayBeRebound(r) && s.auth.admitsStrangers() {
		refusal = "this host name is not allowed; use localhost, or list it in the server's allowed_hosts"
	} else if !s.gate.allowsOrigin(r) {
		refusal = "this origin is not allowed; list it in the server's allowed_origins"
	}
	header := w.Header()
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
	if refusal != "" {
		s.refused(reasonOrigin)
		http.Error(w, refusal, http.StatusForbidden)
		return false
	}
	if origin := r.Header.Get("Origin"); origin != "" {
		header.Set("Access-Control-Allow-Origin", origin)
		header.Add("Vary", "Origin")
		if !s.gate.origins["*"] {
			header.Set("Access-Control-Allow-Credentials", "true")
		}
	}
	if r.Method == http.MethodOptions {
		header.Set("Access-Control-Allow-Methods", "GET, POST")
		header.Set("Access-Control-Allow-Headers", "Authorization, Content-Type")
		w.WriteHeader(http.StatusNoContent)
		return false
	}
	return true
}
