# From the repository's root:  docker build -f deploy/Dockerfile -t warren .

FROM node:22-slim AS build
WORKDIR /opt/warren
COPY package.json package-lock.json .npmrc ./
RUN npm ci --ignore-scripts --no-audit --no-fund
COPY tsconfig.json ./
COPY scripts scripts
COPY src src
RUN npm run build && npm prune --omit=dev --ignore-scripts --no-audit --no-fund

FROM node:22-slim
COPY --from=build /opt/warren/package.json /opt/warren/
COPY --from=build /opt/warren/node_modules /opt/warren/node_modules
COPY --from=build /opt/warren/dist /opt/warren/dist
RUN chmod +x /opt/warren/dist/cli/main.js && ln -s /opt/warren/dist/cli/main.js /usr/local/bin/warren
USER node
EXPOSE 5672 15680
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
  CMD ["node", "-e", "fetch('http://127.0.0.1:15680/readyz').then((answer) => process.exit(answer.ok ? 0 : 1))"]
# No shell in between, so SIGTERM and SIGHUP reach the proxy.
ENTRYPOINT ["warren"]
CMD ["proxy", "--config", "/etc/warren/warren.yaml"]
